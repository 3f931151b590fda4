"""The member's state machine. It is pure: events and the time go in, and effects come out."""
