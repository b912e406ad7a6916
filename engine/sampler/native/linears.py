"""Linear layers for decoding: those that read the same input are merged, and the device packs their weights."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

Pack = Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]


def linear_groups(model: nn.Module, forward: Callable[[], object]) -> list[list[str]]:
    """Return the names of the linear layers that this pass calls once, grouped by the tensor that they are given."""
    calls: list[tuple[str, Tensor]] = []  # this keeps the tensors alive, so that their ids stay unique
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer) is nn.Linear:
                note = partial(lambda name, _, inputs: calls.append((name, inputs[0])), name)
                hooks.enter_context(layer.register_forward_pre_hook(note))
        forward()
    counts = Counter(name for name, _ in calls)
    once = [(name, (id(rows), model.get_submodule(name).bias is None)) for name, rows in calls if counts[name] == 1]
    return [[name for name, _ in group] for _, group in groupby(once, key=lambda call: call[1])]


def pack_linears(model: nn.Module, groups: list[list[str]], pack: Pack) -> ExitStack:
    """Replace these layers by packed copies, which do not follow changes to the weights, until the result is closed."""
    with ExitStack() as undo:
        for names in groups:
            layers = [model.get_submodule(name) for name in names]
            product = _Product(layers, pack)
            for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
                undo.callback(model.set_submodule, name, layer)
                model.set_submodule(name, _Part(layer, product, index))
        return undo.pop_all()


class _Product:
    def __init__(self, layers: list[Any], pack: Pack) -> None:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        self._multiply = pack(weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]))
        self._widths = [len(layer.weight) for layer in layers]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # the input and the result of parts not yet asked for

    def part(self, index: int, rows: Tensor) -> Tensor:
        if len(self._widths) == 1:
            return self._multiply(rows)
        if index not in self._waiting or self._waiting[index][0] is not rows:
            results = self._multiply(rows).split_with_sizes(self._widths, -1)
            self._waiting = {place: (rows, result) for place, result in enumerate(results)}
        return self._waiting.pop(index)[1]


class _Part(nn.Module):
    def __init__(self, layer: Any, product: _Product, index: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias  # models read their dtype or device
        self.forward = partial(product.part, index)
