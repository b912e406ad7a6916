"""A plug-in that lets the xpu and cuda records run without the hardware.

Their placement, environment and collective logic stay. Tensors live on the CPU, and travel over a gloo that refuses
what XCCL gets wrong. These variables steer it:

STAND_IN_DEVICES   what this node has, such as xpu:2
STAND_IN_LOG       a folder in which each worker notes the device that it bound
STAND_IN_FAULT     wrong-sums, or hang:HOSTNAME, on which binding a device never returns
"""

import json
import os
import socket
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import windlass


class StrictGloo(dist.ProcessGroup):
    """A process group with only the collectives below. Any other fails, for want of a back end."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "strict"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _sum(self, tensor, options):
        if options is not None and options.reduceOp != dist.ReduceOp.SUM:
            raise RuntimeError(f"the stand-in refuses {options.reduceOp.op}")
        if tensor.dtype == torch.float64:
            raise RuntimeError("the stand-in refuses fp64")
        self._gloo.allreduce([tensor]).wait()
        if os.environ.get("STAND_IN_FAULT") == "wrong-sums":
            tensor /= self.size()
        return tensor

    def allreduce(self, tensors, opts=None):
        return _done([self._sum(tensor, opts) for tensor in tensors])

    def reduce_scatter_single(self, output, whole, opts=None):
        return _done(output.copy_(self._sum(whole.clone(), opts).view(self.size(), -1)[self.rank()].view_as(output)))

    def all_gather_single(self, output, part, opts=None):
        self._gloo.allgather([list(output.view(self.size(), -1))], [part.flatten().clone()]).wait()
        return _done(output)

    def all_gather_single_coalesced(self, outputs, parts, opts=None):
        return _done([self.all_gather_single(*pair) and pair[0] for pair in zip(outputs, parts, strict=True)])

    # Their names before torch 2.13.
    _reduce_scatter_base = reduce_scatter_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _count(name):
    kind, _, count = os.environ.get("STAND_IN_DEVICES", "").partition(":")
    return int(count) if kind == name else 0


def _bind(index, workers_on_node):
    if os.environ.get("STAND_IN_FAULT") == f"hang:{socket.gethostname()}":
        time.sleep(3600)
    torch.set_num_threads(1)
    if folder := os.environ.get("STAND_IN_LOG"):
        note = {"node": socket.gethostname(), "index": index, "pid": os.getpid(), "environment": dict(os.environ)}
        note["compiles"] = torch._dynamo.eval_frame._stance.stance == "default"
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(note))
    return torch.device("cpu")


dist.Backend.register_backend("strict", StrictGloo, devices=["cpu"])
_cpu = windlass.find_device("cpu")
for _name in ("xpu", "cuda"):
    _hardware = {key: getattr(_cpu, key) for key in ("synchronize", "free_bytes", "empty_cache", "describe", "uuid")}
    _hardware |= {"count": partial(_count, _name), "bind": _bind, "has_bf16": lambda: False, "capture": None}
    windlass.register_device(replace(windlass.find_device(_name), process_group="cpu:strict", **_hardware))
