"""Servers that run on the user's machine, as clients of the fleet: the gateway and forwarded ports."""
