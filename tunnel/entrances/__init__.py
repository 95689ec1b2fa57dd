"""The listeners that turn an accepted connection into a flow."""
