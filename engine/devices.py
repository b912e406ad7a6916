"""One record per kind of device. No other module names a vendor's torch namespace or a collective back end."""

import ctypes
import importlib
import importlib.util
import os
import platform
import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from engine.host_limits import free_host_bytes, usable_cores
from engine.ipex import load_ipex

HOST_BACKEND = "gloo"
HOST = torch.device("cpu")
# Not every back end raises torch.OutOfMemoryError: the CPU's allocator, Level Zero and the BLAS libraries don't.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "OUT_OF_DEVICE_MEMORY", "_ALLOC_FAILED", "bad_alloc")
_EARLIER_PEAKS: dict[torch.device, int] = {}


def loopback_environment() -> dict[str, str]:
    """Keeps the collective libraries of a run on one machine off its other interfaces."""
    interface = "lo0" if platform.system() == "Darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def interface_environment(address: str) -> dict[str, str]:
    """Points gloo at the interface with this address. Left alone, it follows the host's name, often to loopback."""
    interfaces = psutil.net_if_addrs().items()
    names = [name for name, entries in interfaces for entry in entries if entry.address == address]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


def is_out_of_memory(error: BaseException) -> bool:
    has_the_words = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return has_the_words or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _recent_peak_bytes(device: torch.device) -> int:
    if device.type != HOST.type:
        return getattr(torch.get_device_module(device), "max_memory_allocated", lambda: 0)()
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held: of tensors on an accelerator, and of all kinds on the host."""
    return max(_EARLIER_PEAKS.get(device, 0), _recent_peak_bytes(device))


def restart_peak(device: torch.device) -> int:
    """Returns the peak since the last call. Where the system can't forget one, that is the peak of all time."""
    _EARLIER_PEAKS[device], recent = peak_bytes(device), _recent_peak_bytes(device)
    if device.type != HOST.type:
        getattr(torch.get_device_module(device), "reset_peak_memory_stats", lambda: None)()
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return recent


def cap_memory(device: torch.device, limit_bytes: int) -> None:
    """Make the allocator refuse more, where it can be told to."""
    namespace = torch.get_device_module(device)
    if hasattr(namespace, "set_per_process_memory_fraction"):
        total = namespace.get_device_properties(device).total_memory
        namespace.set_per_process_memory_fraction(min(max(limit_bytes / total, 0.0), 1.0))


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
    attention: str = "segments"  # which of engine/kernels computes it for packed tokens
    compiles: bool = False  # whether torch.compile makes a model's blocks faster
    decodes_by_prompt: bool = False  # from one fp32 copy of a prompt's keys and values, instead of one per sample
    pack_linear: Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]] | None = None  # for few rows at a time
    capture: Callable[[Callable[[], Tensor]], Callable[[], Tensor]] | None = None  # records a call as a graph
    compiles_on_several: bool = True  # whether torch.compile is reliable in a pool of more than one
    micro_batch_tokens: int = 16384  # beyond which a larger micro-batch is no faster
    vllm_sleeps: bool = False  # whether vLLM can hand this device's memory back
    vllm_compiles: bool = False  # whether it compiles the model and captures graphs
    peak_tflops: Mapping[str, float] = field(
        default_factory=dict
    )  # dense bf16, by the first text that a model's name has

    def visible_ids(self) -> list[str]:
        """By index, what the node calls each device that this process sees."""
        shown = os.environ.get(self.visibility_variable or "", "").split(",")
        return shown if len(shown) == self.count() and all(shown) else [str(index) for index in range(self.count())]


def _bind_cpu(index: int, workers_on_node: int) -> torch.device:
    # Ray gives an actor one thread, whatever the machine has.
    torch.set_num_threads(max(usable_cores() // workers_on_node, 1))
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped afresh and pays a fault for every page. Reuse freed memory instead,
        # and hand back only what exceeds 2 GiB at the top of the heap.
        m_trim_threshold, m_mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)
    return HOST


def _empty_cpu_cache() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _describe_cpu(index: int) -> str:
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def _cpu_has_bf16() -> bool:
    """Without these instructions bf16 is emulated, and many times slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _pack_cpu_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Given a plain weight, oneDNN rearranges it in each product, which at few rows takes as long as the product."""
    is_bf16 = weight.dtype == torch.bfloat16
    if not torch.backends.mkldnn.is_available() or (is_bf16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return lambda rows: torch.nn.functional.linear(rows, weight, bias)
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(weight, 32), torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


def _capture_cuda(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The call runs once before it is recorded, since libraries can't set themselves up during a capture.

    A wait for the device would spoil the capture and leave torch in a bad state, so the first call of all, which is
    the probe's, raises on one. Later, that mode would also hit a save that runs meanwhile.
    """
    is_first, mode = not _capturing_stream.cache_info().currsize, torch.cuda.get_sync_debug_mode()
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.set_sync_debug_mode("error" if is_first else mode)
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # a save may use the device
            output = call()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@cache
def _capturing_stream() -> Any:
    """cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


def _namespace(name: str) -> Any:
    """`torch.<name>`, which a plug-in package called `torch_<name>` may have to add first."""
    if not hasattr(torch, name) and importlib.util.find_spec(f"torch_{name}"):
        importlib.import_module(f"torch_{name}")
    return getattr(torch, name, None)


def _count(name: str) -> int:
    namespace = _namespace(name)
    return namespace.device_count() if namespace is not None and namespace.is_available() else 0


def _bind(name: str, index: int, workers_on_node: int) -> torch.device:
    _namespace(name).set_device(index)
    _namespace(name).init()  # or a device mesh picks a device of its own
    return torch.device(name, index)


def _free_bytes(name: str, workers_on_node: int) -> int:
    namespace = _namespace(name)
    return namespace.mem_get_info()[0] + namespace.memory_reserved() - namespace.memory_allocated()


def _xpu_free_bytes(workers_on_node: int) -> int:
    try:
        return _free_bytes("xpu", workers_on_node)
    except RuntimeError:  # not every Intel GPU and driver can say; leave a tenth for what torch doesn't know of
        return int(0.9 * torch.xpu.get_device_properties().total_memory) - torch.xpu.memory_allocated()


def _accelerator(name: str, backend: str, **particulars: Any) -> Device:
    return Device(
        name=name,
        process_group=f"cpu:{HOST_BACKEND},{name}:{backend}",
        count=partial(_count, name),
        bind=partial(_bind, name),
        synchronize=lambda: _namespace(name).synchronize(),
        free_bytes=particulars.pop("free_bytes", partial(_free_bytes, name)),
        empty_cache=lambda: _namespace(name).empty_cache(),
        describe=lambda index: _namespace(name).get_device_name(index),
        uuid=lambda index: str(getattr(_namespace(name).get_device_properties(index), "uuid", "")),
        **particulars,
    )


CPU = Device(
    name="cpu",
    process_group=f"cpu:{HOST_BACKEND}",
    ray_resources=(),
    count=lambda: 1,
    bind=_bind_cpu,
    has_bf16=_cpu_has_bf16,
    synchronize=lambda: None,
    free_bytes=lambda workers_on_node: free_host_bytes() // workers_on_node,
    empty_cache=_empty_cpu_cache,
    describe=_describe_cpu,
    # glibc's per-thread cache keeps the scraps that aligning a tensor leaves, which cuts the heap into unusable gaps.
    environment={"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"},
    tokens_between_syncs=1,
    head_chunk_logits=2**21,
    attention="tiles",
    decodes_by_prompt=True,
    pack_linear=_pack_cpu_linear,
    micro_batch_tokens=2048,
)

# Workers see all of a node's devices and bind to one: per-rank masks can hang oneCCL (uxlfoundation/oneCCL 217).
CUDA = _accelerator(
    "cuda",
    "nccl",
    ray_resources=("GPU",),
    has_bf16=lambda: _namespace("cuda").is_bf16_supported(including_emulation=False),
    environment={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"},
    visibility_variable="CUDA_VISIBLE_DEVICES",
    attention="varlen",
    compiles=True,
    capture=_capture_cuda,
    vllm_sleeps=True,
    vllm_compiles=True,
    peak_tflops={"H100 PCIe": 756, "H100 80GB HBM3": 989, "H200": 989, "A100": 312},
)
XPU = _accelerator(
    "xpu",
    "xccl",
    ray_resources=("xpu", "GPU"),  # Ray finds Intel GPUs itself, as GPU, only where dpctl is installed
    free_bytes=_xpu_free_bytes,
    load_extensions=load_ipex,
    attention="padded",
    compiles=True,
    compiles_on_several=False,
    has_bf16=lambda: _namespace("xpu").is_bf16_supported(including_emulation=False),
    environment={"RAY_EXPERIMENTAL_NOSET_ZE_AFFINITY_MASK": "1", "CCL_ATL_TRANSPORT": "ofi"},
    visibility_variable="ZE_AFFINITY_MASK",
    vllm_sleeps=True,
    peak_tflops={"Max 1550": 419, "Max 1100": 355, "B60": 98, "B580": 110},  # a Max 1550 shows as two tiles
)
NPU = _accelerator(
    "npu",
    "hccl",
    ray_resources=("NPU",),
    has_bf16=lambda: _namespace("npu").is_bf16_supported(),
    environment={"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"},
    visibility_variable="ASCEND_RT_VISIBLE_DEVICES",
    fused_optimizer=False,
)
