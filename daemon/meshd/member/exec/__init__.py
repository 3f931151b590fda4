"""The I/O around the member: slots, their runners, and the guard."""
