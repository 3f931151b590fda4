"""What is particular to each kind of job. `base.py` has the interface, and `registry.py` picks the kind."""
