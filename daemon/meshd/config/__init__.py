"""Every settings model. This file imports nothing, so a client loads only the models that it needs."""
