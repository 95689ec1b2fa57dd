"""The wire protocol as pure objects: nothing here does I/O or reads a clock."""
