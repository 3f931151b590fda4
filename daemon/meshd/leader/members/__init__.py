"""Who is in the fleet, and which jobs each member may run."""
