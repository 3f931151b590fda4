"""The leader's I/O. It turns messages into events and performs effects, and decides nothing."""
