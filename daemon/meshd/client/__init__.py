"""The Python API. The commands are built on it."""
