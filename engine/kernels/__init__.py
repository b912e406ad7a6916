"""Ways to compute attention over packed tokens. A device's record names one, and `segments` is the fallback."""

from engine.kernels.one_call import PaddedAttention, VarlenAttention
from engine.kernels.segments import SegmentAttention
from engine.kernels.tiles import TiledAttention

KERNELS: dict[str, type[SegmentAttention]] = {
    "segments": SegmentAttention,
    "tiles": TiledAttention,
    "varlen": VarlenAttention,
    "padded": PaddedAttention,
}
