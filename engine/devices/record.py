"""What Windlass has to know of a kind of device."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

HOST_BACKEND = "gloo"
HOST = torch.device("cpu")


@dataclass(frozen=True)
class Device:
    """How to find, use and measure one kind of device. Ray pickles it, and the process that uses it calls it."""

    name: str
    process_group: str  # for `init_process_group`
    ray_resources: tuple[str, ...]  # a worker takes one unit of the first that nodes declare; none: it shares the host
    count: Callable[[], int]  # on this machine
    bind: Callable[[int, int], torch.device]  # from the device's index and the number of workers on the node
    has_bf16: Callable[[], bool]
    synchronize: Callable[[], None]
    free_bytes: Callable[[int], int]  # for this worker, from the number of workers on the node
    empty_cache: Callable[[], object] = lambda: None  # hands the allocator's unused memory back
    describe: Callable[[int], str] = lambda index: "unknown model"
    uuid: Callable[[int], str] = lambda index: ""  # tells apart devices that two containers both call number 0
    load_extensions: Callable[[], str | None] = lambda: None  # before `bind`; may return a note for the user
    seed: Callable[[int], object] = torch.manual_seed  # reaches every kind of device that torch has loaded
    environment: Mapping[str, str] = field(default_factory=dict)  # for workers, unless the user has set it
    visibility_variable: str | None = None  # the one that hides and renumbers devices
    tokens_between_syncs: int = 16  # how many the sampler decodes before the host looks at them
    head_chunk_logits: int = 2**27  # how many logits exist at a time
    fused_optimizer: bool = True
    attention: str = "segments"  # which of engine/attention's kernels computes it for packed tokens
    compiles: bool = False  # whether torch.compile makes a model's blocks faster
    # Whether the sampler's cache is in fp32 and its steps have exact sizes, as suits a CPU, which multiplies fp32 of
    # any shape without generating code. Whatever the name suggests, all devices keep a prompt once for its samples.
    decodes_by_prompt: bool = False
    pack_linear: Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]] | None = None  # for few rows at a time
    capture: Callable[[Callable[[], Tensor]], Callable[[], Tensor]] | None = None  # records a call as a graph
    compiles_on_several: bool = True  # whether torch.compile is reliable in a pool of more than one
    micro_batch_tokens: int = 16384  # beyond which a larger micro-batch is no faster
    vllm_sleeps: bool = False  # whether vLLM can hand this device's memory back
    vllm_compiles: bool = False  # whether it compiles the model and captures graphs
    # The dense bf16 rate, by the first of these texts that is in a model's name.
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    driver: Callable[[int], str | None] = lambda index: None  # its version
    peak_factor: Callable[[int], float] = lambda index: 1.0  # for a model that comes in several sizes under one name
    allocator_share: float | None = None  # of the free memory, if torch has to refuse more before the driver does
    allocator_options: str = ""  # as in PYTORCH_ALLOC_CONF, unless the user has set that
    leaks_when_emptied: bool = False  # whether `empty_cache` loses memory in a pool of more than one
    why_absent: Callable[[], str | None] = lambda: None  # when `count` is 0 although the machine has such a device
    # Takes the bound device and the pool's size. It raises InputError for what cannot work, and returns warnings.
    check: Callable[[torch.device, int], list[str]] = lambda device, ranks: []
    cache_block_tokens: int = 256  # in the native sampler's cache. torch's flash kernel takes only multiples of 256
    reads_block_tables: bool = False  # whether torch's `varlen_attn` runs here, which decodes from a table of blocks

    def known_peak_tflops(self, index: int) -> float | None:
        name = self.describe(index)
        peaks = (peak for text, peak in self.peak_tflops.items() if re.search(rf"{re.escape(text)}(?!\d)", name))
        return next((peak * self.peak_factor(index) for peak in peaks), None)

    def visible_ids(self) -> list[str]:
        """Return the node's id of each device that this process sees."""
        shown = os.environ.get(self.visibility_variable or "", "").split(",")
        return shown if len(shown) == self.count() and all(shown) else [str(index) for index in range(self.count())]
