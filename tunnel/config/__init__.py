"""The settings of a relay and an agent, read from flags, variables and a YAML file."""
