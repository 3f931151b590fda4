"""What every layer needs: the clock, logging, paths, systemd, and the effects that state machines share."""
