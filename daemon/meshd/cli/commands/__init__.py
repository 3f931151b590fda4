"""The click commands. `main.py` lists them, and imports only the module of the one that is run."""
