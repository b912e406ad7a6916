"""The CPU's record."""

import ctypes
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from engine.devices.host_limits import free_host_bytes, usable_cores
from engine.devices.record import HOST, HOST_BACKEND, Device
from engine.devices.spinning import spin_only_when_alone


def _bind_cpu(index: int, workers_on_node: int) -> torch.device:
    # Ray gives an actor one thread, whatever the machine has.
    torch.set_num_threads(max(usable_cores() // workers_on_node, 1))
    spin_only_when_alone()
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
    """Return whether the CPU has bf16 instructions. Emulated bf16 is many times slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _pack_cpu_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Pack a weight once. oneDNN would rearrange a plain one in each product, doubling its time at few rows."""
    is_bf16 = weight.dtype == torch.bfloat16
    if not torch.backends.mkldnn.is_available() or (is_bf16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return lambda rows: torch.nn.functional.linear(rows, weight, bias)
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(weight, 32), torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows, packed, bias, "none", [], "")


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
    cache_block_tokens=32,
    pack_linear=_pack_cpu_linear,
    micro_batch_tokens=2048,
)
