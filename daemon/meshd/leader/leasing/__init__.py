"""Which job gets which slot, and the account of who holds what."""
