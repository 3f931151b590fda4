"""Whether the person at this machine needs it: a pure policy, and its sensors."""
