"""The leader: a pure state machine, its election, and in `shell/` the I/O that runs them."""
