"""The latency load test behind `tunnel bench`."""
