"""Flows to sockets, flows to links, and a relay's forwarding between links."""
