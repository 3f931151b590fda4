"""This machine's accelerators: a probe for each vendor, their health, and what an item is shown."""
