"""A deterministic simulation: the real state machines over a fake bus, store and clock.

One seed fixes the fleet, its jobs and its faults. `python -m tests.simulation` runs many, or traces one.
"""
