"""Ways to compute attention over packed tokens. A device's record names one, and `segments` is the fallback."""

from engine.attention.one_call import PaddedAttention, VarlenAttention
from engine.attention.segments import SegmentAttention
from engine.attention.tiles import TiledAttention

KERNELS: dict[str, type[SegmentAttention]] = {
    "segments": SegmentAttention,
    "tiles": TiledAttention,
    "varlen": VarlenAttention,
    "padded": PaddedAttention,
}
