"""The process that starts every runner, and kills them all when its daemon dies or hangs."""
