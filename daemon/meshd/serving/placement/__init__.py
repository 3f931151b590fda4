"""Decides where a model goes. It is pure. The rules follow GPUStack's, and docs/models.md states them."""

from meshd.serving.placement.ranking import candidates, shortfall

__all__ = ["candidates", "shortfall"]
