"""The `meshd` command, built on the Python API.

Modules that `--help` loads import the client and pydantic inside functions, so that it answers at once.
"""
