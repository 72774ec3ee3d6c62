"""The steps of running a backbone that aligned inference (`flow.py`) and unaligned inference (`unaligned.py`) share."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

from framer.flow.backbone import Backbone
from framer.flow.compositing import Blend
from framer.flow.distance import Reference, estimate_iteratively


def iterate_backbone(
    backbone: Backbone,
    predict: Callable[[Any, Reference], Any],
    start: Any,
    distance: Any,
    iterations: int | None,
    make_reference: Callable[[Any, Any], Reference] = Reference,
) -> Any:
    """Run `estimate_iteratively` on `predict`, with the step count of `backbone` for the option `iterations`."""
    return estimate_iteratively(predict, start, distance, backbone.get_iteration_count(iterations), make_reference)


def expand_residual(blend: Blend, channel_count: int) -> Blend:
    """Expand the residual [B, 1 or 3, H, W] to RGB or RGBA. A backbone predicts only color, so its alpha is zero."""
    residual = blend.residual.expand(-1, 3, -1, -1)
    if channel_count == 4:
        residual = functional.pad(residual, (0, 0, 0, 0, 0, 1))
    return blend._replace(residual=residual.contiguous())
