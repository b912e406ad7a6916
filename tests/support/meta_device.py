"""An accelerator without the hardware: torch's meta device, on which tensors have shapes and no data.

A record's own code paths run there at a real model's size. `Watch` notes what would hurt on the device itself.
"""

import copy
import functools
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
import transformers
from torch.distributed._composable import checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.attention import interface as attention
from engine.model.networks import FastPaths
from engine.training import fsdp
from framework.planning.flops import Flops

META, aten = torch.device("meta"), torch.ops.aten
QWEN3_8B = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
QWEN3_8B |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960, "dtype": "bfloat16"}
_SIZED_BY_DATA = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount, aten.equal}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class Fault(AssertionError):
    pass


class Watch(TorchDispatchMode):
    """Raises on a host tensor among the device's, on fp64, and on a wait for the device unless `may_wait` is set."""

    def __init__(self):
        super().__init__()
        self.may_wait, self.waits = False, 0

    def wait(self, what):
        if not self.may_wait:
            raise Fault(f"a wait for the device: {what}")
        self.waits += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(tensor.is_meta for tensor in inputs)
        if name in (aten._to_copy, aten.copy_):
            source, target = (args[1], args[0].device) if name is aten.copy_ else (args[0], kwargs.get("device"))
            blocks = not (kwargs.get("non_blocking") or args[2:] == (True,))
            if source.is_meta and target not in (None, META):
                if blocks:
                    self.wait("a copy to the host")
                return torch.zeros(source.shape, dtype=kwargs.get("dtype", source.dtype))
            if not source.is_meta and target == META and blocks:
                self.wait("a blocking copy from the host")
        elif is_on_device:
            if any(not tensor.is_meta and tensor.ndim for tensor in inputs):
                raise Fault(f"a host tensor in {function}")
            if name is aten._local_scalar_dense:
                self.wait("reading a number")
                return 0.0
            has_mask = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
            if name in _SIZED_BY_DATA or has_mask or (name is aten.repeat_interleave and "output_size" not in kwargs):
                self.wait(f"the size of the result of {function}")
        result = function(*args, **kwargs)
        if any(isinstance(t, torch.Tensor) and t.is_meta and t.dtype == torch.float64 for t in tree_leaves(result)):
            raise Fault(f"fp64 in {function}")
        return result


class _Constructors(TorchFunctionMode):
    """On the meta device, these make no copy that the dispatcher would see."""

    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and result.is_meta and not isinstance(args[0], torch.Tensor):
            self._watch.wait("a tensor made from the host's numbers")
        return result


@contextmanager
def watched():
    with Watch() as watch, _Constructors(watch):
        yield watch


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        output = torch.empty_like(query)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx, gradient):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def use_sdpa_of(kind, monkeypatch):
    """Choose between a flash kernel and plain math as torch does on CUDA, on XPU, or on an XPU that has no flash.

    XPU's flash kernel takes no mask, and in torch 2.10 and 2.11 only contiguous inputs. Math keeps all scores.
    """

    def sdpa(query, key, value, mask=None, *, is_causal=False, **options):
        has_mask = isinstance(mask, torch.Tensor)
        is_contiguous = all(states.transpose(1, 2).is_contiguous() for states in (query, key, value))
        if kind == "cuda" or (kind == "xpu" and not has_mask and is_contiguous):
            return _Flash.apply(query, key, value)
        mask = mask if has_mask else torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=META)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", sdpa)
    monkeypatch.setattr(attention, "causal_lower_right", lambda *_: "lower right")  # it fails under a dispatch mode
    monkeypatch.setattr(attention, "has_fused_kernel", functools.cache(attention.has_fused_kernel.__wrapped__))


class Unloaded:
    """Stands for `Pretrained`, with a config and no files."""

    source = None

    def __init__(self, layers, **changes):
        self.config = transformers.Qwen3Config(**QWEN3_8B | changes, num_hidden_layers=layers)
        self.stored = self.skeleton(torch.bfloat16)

    def skeleton(self, dtype):
        with META:
            return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype).eval()

    def hollow(self, dtype):
        return self


def engine_on_meta(record, pretrained, spec, monkeypatch):
    """Return the real engine, on the record's fastest path. FSDP2 refuses meta tensors, so it is left out."""

    def unsharded(network, *_, checkpointing, **__):
        network.set_requires_all_reduce = lambda _: None
        for block in network.model.get_decoder().layers if checkpointing else ():
            checkpoint(block)

    def fastest(engine, *_):
        engine.network.take(FastPaths(True, engine.network.has_chunked_head, record.attention))

    for name, function in {"shard": unsharded, "fill": lambda *_: None, "probe": fastest}.items():
        monkeypatch.setattr(fsdp, name, function)
    # What follows the last pass has to wait for the device.
    monkeypatch.setattr(fsdp, "_floats", dict)
    monkeypatch.setattr(fsdp, "peak_bytes", lambda device: 0)
    monkeypatch.setattr(fsdp.FsdpEngine, "_step", lambda engine, lr: 0.0)
    record = replace(record, fused_optimizer=False)
    world = SimpleNamespace(device=record, torch_device=META, size=16, flops=Flops(), gather=lambda value: [value])
    world.compute_dtype = lambda setting: torch.bfloat16
    return fsdp.FsdpEngine(world, pretrained, spec)


def saved_bytes(engine, batch):
    """Return what autograd keeps of one forward pass, beside the weights."""
    storages = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine._forward(engine.network, batch)
    weights = {id(parameter.untyped_storage()) for parameter in engine.network.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)
