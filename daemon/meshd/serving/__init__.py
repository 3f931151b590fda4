"""All that is particular to models: sizing them, placing them, and starting their engines."""
