"""Who may run a job, who is served first, and how much each gets. Pure."""
