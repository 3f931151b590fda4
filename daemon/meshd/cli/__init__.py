"""The `meshd` command. Modules here import the client late, so that `--help` answers at once."""
