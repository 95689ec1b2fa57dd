"""The owner-only socket through which commands talk to a running relay or agent."""
