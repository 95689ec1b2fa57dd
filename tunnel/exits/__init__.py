"""The agent's dials to the services that it exposes."""
