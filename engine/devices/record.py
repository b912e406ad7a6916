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
    """How to find, use and measure one kind of device. Ray pickles the record, and its functions run in the workers."""

    name: str
    process_group: str  # the back end string for `init_process_group`
    # A worker takes one unit of the first of these that the nodes declare. With none, workers share the host.
    ray_resources: tuple[str, ...]
    count: Callable[[], int]  # the number of devices on this machine
    bind: Callable[[int, int], torch.device]  # takes the device's index and the number of workers on the node
    has_bf16: Callable[[], bool]
    synchronize: Callable[[], None]
    free_bytes: Callable[[int], int]  # this worker's free memory, given the number of workers on the node
    empty_cache: Callable[[], object] = lambda: None  # hands the allocator's unused memory back
    describe: Callable[[int], str] = lambda index: "unknown model"
    uuid: Callable[[int], str] = lambda index: ""  # tells apart devices that two containers both call number 0
    load_extensions: Callable[[], str | None] = lambda: None  # runs before `bind`, and may return a note for the user
    seed: Callable[[int], object] = torch.manual_seed  # reaches every kind of device that torch has loaded
    environment: Mapping[str, str] = field(default_factory=dict)  # variables for workers, unless the user has set them
    visibility_variable: str | None = None  # the variable that hides and renumbers devices
    tokens_between_syncs: int = 16  # how many tokens the sampler decodes before the host reads them
    head_chunk_logits: int = 2**27  # how many logits exist at a time
    fused_optimizer: bool = True
    attention: str = "segments"  # the kernel in engine/attention to use for packed tokens
    compiles: bool = False  # whether torch.compile makes a model's blocks faster
    # Whether the sampler's cache is in fp32 and its steps have exact sizes, as suits a CPU, which multiplies fp32 of
    # any shape without generating code. Whatever the name suggests, all devices keep a prompt once for its samples.
    decodes_by_prompt: bool = False
    # This repacks a linear layer's weight for products with few rows, as in decoding.
    pack_linear: Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]] | None = None
    capture: Callable[[Callable[[], Tensor]], Callable[[], Tensor]] | None = None  # records a call as a graph
    compiles_on_several: bool = True  # whether torch.compile is reliable in a pool of more than one
    micro_batch_tokens: int = 16384  # a larger micro-batch is no faster
    vllm_sleeps: bool = False  # whether vLLM can hand this device's memory back
    vllm_compiles: bool = False  # whether vLLM compiles the model and captures graphs
    # The dense bf16 rate in TFLOP/s, under the first of these keys that appears in the device's name.
    peak_tflops: Mapping[str, float] = field(default_factory=dict)
    driver: Callable[[int], str | None] = lambda index: None  # the driver's version
    peak_factor: Callable[[int], float] = lambda index: 1.0  # for a model that comes in several sizes under one name
    # The share of the free memory at which to cap torch's allocator, where torch has to refuse before the driver does.
    allocator_share: float | None = None
    allocator_options: str = ""  # as in PYTORCH_ALLOC_CONF, unless the user has set that
    leaks_when_emptied: bool = False  # whether `empty_cache` loses memory in a pool of more than one
    # explains why `count` is 0 although the machine has such a device
    why_absent: Callable[[], str | None] = lambda: None
    # This takes the bound device and the pool's size, raises InputError for what cannot work, and returns warnings.
    check: Callable[[torch.device, int], list[str]] = lambda device, ranks: []
    # The block size of the native sampler's KV cache. torch's flash kernel takes only multiples of 256.
    cache_block_tokens: int = 256
    reads_block_tables: bool = False  # whether torch's `varlen_attn` runs here, which decodes from a table of blocks

    def known_peak_tflops(self, index: int) -> float | None:
        name = self.describe(index)
        peaks = (peak for text, peak in self.peak_tflops.items() if re.search(rf"{re.escape(text)}(?!\d)", name))
        return next((peak * self.peak_factor(index) for peak in peaks), None)

    def visible_ids(self) -> list[str]:
        """Return the node's id of each device that this process sees."""
        shown = os.environ.get(self.visibility_variable or "", "").split(",")
        return shown if len(shown) == self.count() and all(shown) else [str(index) for index in range(self.count())]
