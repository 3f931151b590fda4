"""Files on their way to and from items: sent files, collected files and checkpoints."""
