"""Assembles the daemon from a member and a candidate for leader."""
