"""The leader: a pure state machine, its election, and in `runtime/` the I/O that runs them."""
