"""What a leader knows during its epoch, in tables. Each table is the only writer of its own data."""
