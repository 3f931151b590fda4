"""The member, which runs leases on this machine. `core/` decides, and `runtime.py` and `exec/` do the I/O."""
