"""Side-by-side benchmarks: `python -m perf --help`."""
