"""Checks each hop between a service and its clients, and names the fix for each fault."""
