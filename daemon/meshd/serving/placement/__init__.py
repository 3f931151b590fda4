"""Where a model goes. The ladders and the scores follow GPUStack's; docs/models.md states them."""

from meshd.serving.placement.ranking import candidates
from meshd.serving.placement.shortage import shortfall

__all__ = ["candidates", "shortfall"]
