"""What outlives a leader: the ledger, and the journal and snapshots that it is rebuilt from."""
