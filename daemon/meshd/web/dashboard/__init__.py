"""`meshd dashboard`: a web view of the fleet, which is a client under its caller's own login."""
