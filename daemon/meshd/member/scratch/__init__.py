"""An item's files on its member: scratch folders, the cache of sent files, and checkpoints."""
