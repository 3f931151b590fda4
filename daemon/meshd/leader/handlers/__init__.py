"""What the leader does about each kind of event."""
