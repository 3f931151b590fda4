"""Runs the member's leases: their runners, output and results, and the link to the guard."""
