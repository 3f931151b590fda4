"""Decides which waiting job gets each free slot."""
