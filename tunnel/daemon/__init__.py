"""What a relay and an agent share as long-running processes: logs, signals, status, metrics."""
