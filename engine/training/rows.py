"""Each rank's rows of the weights that a sampler needs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from engine.devices.world import World
from engine.model.lora import plain_name
from engine.progress import note_progress
from engine.training.fsdp import FsdpEngine
from engine.training.sharding import shard_rows


class Rows(NamedTuple):
    name: str
    first: int
    values: Tensor


def changing_shapes(engine: FsdpEngine, whole_layers: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of the plain transformers model that training changes."""
    parameters = _parameters(engine)
    return {name: tuple(parameters[name].shape) for name in engine.changing_weights(whole_layers)}


def own_rows(engine: FsdpEngine, world: World, names: Sequence[str]) -> Iterator[Rows]:
    """Yield this rank's rows of each weight. After a cast to the compute dtype, they match `engine.model_weights`.

    Most are the shards themselves, so that one copy can both move and cast them. Only a weight with an adapter is
    gathered, since a product of fewer rows could round differently.
    """
    parameters, adapter = _parameters(engine), engine.network.adapter
    adapted = [name for name in names if adapter is not None and adapter.changes(name)]
    merged = engine.model_weights(adapted)
    for name in names:
        note_progress()
        rows = shard_rows(len(parameters[name]), world)
        yield Rows(name, rows.start, next(merged)[1][rows] if name in adapted else parameters[name].detach().to_local())


def _parameters(engine: FsdpEngine) -> dict[str, Any]:
    return {plain_name(name): parameter for name, parameter in engine.network.model.named_parameters()}
