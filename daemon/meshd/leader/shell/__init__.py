"""The I/O around the leader: campaigns, the effects of a term, and the API."""
