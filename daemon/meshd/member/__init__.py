"""The lease holder: a pure state machine, and in `shell/` the I/O that runs its slots."""
