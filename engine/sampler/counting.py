"""Counting a sampler's floating-point operations."""

from engine.devices.world import World
from engine.sampler.tokens import Response
from framework.planning.flops import Extent, Flops, Shape


def count_flops(world: World, shape: Shape, response: Response, positions: range, is_decoded: bool) -> None:
    """Add the FLOPs of these positions of a response. Positions that were computed before count as recomputation.

    Decoded tokens go through the head, and see only those before them. In prefill, masked pairs count too.
    """

    def flops(span: range) -> float:
        pairs = len(span) * ((span.start + span.stop + 1) / 2 if is_decoded else positions.stop)
        return shape.forward(Extent(len(span), pairs, len(span) * is_decoded))

    redone = max(response.computed - positions.start, 0)
    response.computed = max(response.computed, positions.stop)
    world.flops = world.flops.plus(Flops(flops(positions[redone:]), flops(positions[:redone])))
