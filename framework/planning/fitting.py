"""Turning `auto` into the fastest choices that the memory model lets fit."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from framework.algorithms.offline_losses import PAIR_LOSSES
from framework.errors import InputError
from framework.models.buckets import BUCKET_BYTES
from framework.planning.memory import (
    GIB,
    WORKER_BYTES,
    Bytes,
    Footprint,
    Hardware,
    MicroBatchPlan,
    ModelMemory,
    Phase,
    SamplerMemory,
    Work,
)
from framework.roles import ROLES
from framework.sampling import Backend, CacheSize
from framework.settings.schema import Settings

USABLE_SHARE = 0.9  # the rest is for fragmentation and for errors in the memory model
# Fragmentation in glibc's heap, as a multiple of the short-lived tensors, and of the gradients allocated among them.
_PASSING_GAPS, _GRADIENT_GAPS = 0.15, 1.5
_CACHE_UNIT_BYTES = 2**20
_CHECKPOINTING_COST = 4 / 3  # the time with activation checkpointing, relative to that without
_OVERSIZE_COST = 1.05  # a micro-batch over the device's best has to save this much, since it takes more memory
_SHORT_PROMPT_TOKENS = 1024  # a limit up to the default one is no sign that prompts are long
# The FLOPs that a device computes while a byte crosses PCIe: 125 TFLOP/s and 25 GB/s, as assumed for an A100.
_FLOPS_PER_COPIED_BYTE = 5000


@dataclass(frozen=True)
class Fit:
    """How one pool will use its devices."""

    hardware: Hardware
    models: Mapping[str, ModelMemory]
    choices: Mapping[str, MicroBatchPlan]
    sampler: SamplerMemory | None
    cache_bytes: int
    offload: bool
    validates: bool

    @property
    def idle(self) -> dict[str, Bytes]:
        roles = {role: model.idle() for role, model in self.models.items()}
        return roles | ({"rollout": self.sampler.idle(self.cache_bytes)} if self.sampler else {})

    def computing(self, role: str, choice: MicroBatchPlan) -> Phase:
        model = self.models[role]
        return self._phase(f"{role} {'update' if model.trains else 'pass'}", {role: model.busy(choice)})

    def sampling(self, cache_bytes: int, name: str = "sampling") -> Phase:
        assert self.sampler is not None
        return self._phase(name, {"rollout": self.sampler.busy(cache_bytes)})

    @property
    def phases(self) -> list[Phase]:
        phases = [self.computing(role, self.choices[role]) for role in reversed(list(self.models))]
        for role, model in self.models.items():
            if model.trains and self.offload:
                gradients = Counter(gradients=model.gradient_bytes)
                phases.append(self._phase(f"{role} optimizer", {role: gradients}, with_optimizer=True))
        if self.sampler is None:
            return phases
        if actor := self.models.get("actor"):
            largest = max(actor.model.outside_layers, actor.model.largest_layer)
            bucket = min(BUCKET_BYTES, self.sampler.weight_bytes)
            busy = {"actor": Counter(weights=max(4 * largest, 2 * bucket)), "rollout": self.sampler.loading()}
            phases.append(self._phase("weight transfer", busy))
        step_bytes = self.sampler.work.sequences * self.sampler.sequence_bytes
        if self.sampler.is_vllm:  # vLLM allocates its whole cache at once
            return [self.sampling(self.cache_bytes), *phases]
        if self.validates and self.cache_bytes > step_bytes:  # validation may have enough rows to fill it
            phases.append(self.sampling(self.cache_bytes, "validation"))
        return [self.sampling(min(self.cache_bytes, step_bytes)), *phases]

    def _phase(self, name: str, busy: Mapping[str, Bytes], *, with_optimizer: bool = False) -> Phase:
        held = {role: idle + busy.get(role, Counter()) for role, idle in self.idle.items()}
        if self.offload and not self.hardware.is_host:
            stays = ["rollout"] if self.sampler and self.sampler.is_vllm else []  # offload does not move vLLM
            held = {role: held[role] for role in (*busy, *stays)}
            for own in () if with_optimizer else held.values():
                del own["optimizer"]
        passing = sum(own.total() - own["kv_cache"] for own in busy.values())
        gradients = sum(self.models[role].gradient_bytes for role in busy if role in self.models)
        gaps = int(_PASSING_GAPS * passing + _GRADIENT_GAPS * gradients) * self.hardware.is_host
        return Phase(name, held | {"process": Counter(runtime=self.hardware.runtime_bytes + gaps)})

    @property
    def peak_bytes(self) -> int:
        return max(phase.total for phase in self.phases)

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.hardware.memory_bytes)

    @property
    def drops_sampler_weights(self) -> bool:
        """Return whether the sampler's weights need no host copy, because an actor in its pool sends them all."""
        actor = self.models.get("actor")
        sends_all = actor is not None and actor.trained == actor.model.parameters
        return sends_all and self._sampler_leaves

    @property
    def _sampler_leaves(self) -> bool:
        sampler = self.sampler
        return sampler is not None and (sampler.backend.sleeps or (self.offload and not sampler.is_vllm))

    @property
    def copied_bytes(self) -> int:
        """Return the bytes that cross between host and device in a step.

        Trained weights make two round trips: for a forward pass, and for the update.
        """
        has_company = len(self.models) + (self.sampler is not None) > 1
        copied = 0
        for model in self.models.values() if self.offload else ():
            idle = model.idle()
            copied += (4 if model.trains else 1) * idle["weights"] * has_company
            copied += 2 * idle["optimizer"] * model.work.times_per_step
        if self.sampler and self._sampler_leaves and not self.drops_sampler_weights:
            copied += 2 * self.sampler.weight_bytes
        return copied

    @property
    def offloaded_bytes(self) -> int:
        moved = [model.idle().total() for model in self.models.values()] if self.offload else []
        if self.sampler and self._sampler_leaves and not self.drops_sampler_weights:
            moved.append(self.sampler.weight_bytes)
        return sum(moved)

    @property
    def fits_the_host(self) -> bool:
        host_bytes, moved = self.hardware.host_bytes, self.offloaded_bytes
        return not moved or host_bytes is None or moved + WORKER_BYTES <= USABLE_SHARE * host_bytes

    @property
    def fits(self) -> bool:
        sampler = self.sampler
        holds_a_sequence = sampler is None or not sampler.has_blocks or self.cache_bytes >= sampler.sequence_bytes
        return self.peak_bytes <= self.usable_bytes and self.fits_the_host and holds_a_sequence

    def cache_size(self) -> CacheSize:
        assert self.sampler is not None
        if self.sampler.is_vllm and self.cache_bytes < self.sampler.sequence_bytes:
            raise InputError(
                f"One sequence needs {self.sampler.sequence_bytes / GIB:.3g} GiB to decode, and rollout.cache_gib "
                f"allows {self.cache_bytes / GIB:.3g}. Raise it, or lower rollout.max_new_tokens."
            )
        return self.sampler.cache_size(self.cache_bytes)

    def settings(self) -> list[str]:
        """Return the choices as the overrides that would make them."""
        lines = []
        for role, choice in self.choices.items():
            if role != "reference":
                lines.append(f"{ROLES[role].budget_key}={choice.budget_tokens}")
            if self.models[role].trains:
                lines.append(f"{role}.activation_checkpointing={str(choice.checkpointing).lower()}")
        if self.sampler:
            lines.append(f"rollout.cache_gib={math.ceil(1000 * self.cache_bytes / GIB) / 1000:g}")
        return [*lines, f"cluster.offload={str(self.offload).lower()}"]


def work_of(role: str, settings: Settings, ranks: int, *, is_update: bool) -> Work:
    data, rollout, times = settings.data, settings.rollout, 1
    if is_update:
        own = getattr(settings, role)
        times = own.epochs_per_step * -(-data.rows_per_step // (own.rows_per_update or data.rows_per_step))
    if not settings.algorithm.is_online:
        has_pairs = settings.algorithm.loss in PAIR_LOSSES
        return Work(-(-data.rows_per_step // ranks), 1 + has_pairs, 1, data.max_tokens - 1, has_pairs, times)
    rows, new_tokens = data.rows_per_step, rollout.max_new_tokens
    if is_update:
        rows = min(getattr(settings, role).rows_per_update or rows, rows)
    elif role in ("rollout", "reward") and data.has_validation:
        new_tokens = max(new_tokens, settings.val.max_new_tokens or 0)
    sequences = -(-rows * rollout.samples_per_prompt // ranks)
    if settings.agent.program:  # its prompts may all differ, and a first call of a few tokens may grow to the limit
        return Work(sequences, 1, 1, data.max_prompt_tokens + new_tokens - 1, times_per_step=times)
    group_size = 1 if role == "reward" else min(rollout.samples_per_prompt, sequences)
    return Work(sequences / group_size, group_size, data.max_prompt_tokens, new_tokens, times_per_step=times)


def fit_pool(
    settings: Settings, footprints: Mapping[str, Footprint], hardware: Hardware, backend: Backend, *, trains: bool
) -> Fit:
    """Return the fastest plan that fits the roles with these footprints, or else the one that needs least memory."""
    models, sampler = {}, None
    for role, footprint in footprints.items():
        is_trained = trains and ROLES[role].is_trained
        sharers = hardware.ranks // (backend.tensor_parallel_size if role == "rollout" else 1)
        work = work_of(role, settings, sharers, is_update=is_trained)
        if role == "rollout":
            sampler = SamplerMemory(footprint, hardware, work, backend)
        else:
            models[role] = ModelMemory(footprint, hardware, work, is_trained)
    fits = []
    for offload in _options(settings.cluster.offload, helps=not hardware.is_host):
        fit = Fit(hardware, models, {}, sampler, 0, offload, settings.data.has_validation)
        if sampler and sampler.is_vllm and not backend.sleeps:
            fit = replace(fit, cache_bytes=_lasting_cache_bytes(fit, settings))
            fits.append(replace(fit, choices={role: _choose(fit, role, settings) for role in models}))
            continue
        fit = replace(fit, choices={role: _choose(fit, role, settings) for role in models})
        fits.append(replace(fit, cache_bytes=_cache_bytes(fit, settings.rollout.cache_gib)))
    if fitting := [fit for fit in fits if fit.fits]:
        return min(fitting, key=_step_cost)
    return min(fits, key=lambda fit: (not fit.fits_the_host, fit.peak_bytes))


def _options(setting: bool | Literal["auto"], *, helps: bool) -> list[bool]:
    return [False, True][: 1 + helps] if setting == "auto" else [setting]


def _choose(fit: Fit, role: str, settings: Settings) -> MicroBatchPlan:
    model = fit.models[role]
    own = settings.reward.model if role == "reward" else settings.critic if role == "critic" else settings.actor
    budgets = list(_budgets(model)) if own.tokens_per_micro_batch == "auto" else [own.tokens_per_micro_batch]
    checkpointing = getattr(own, "activation_checkpointing", False) if model.trains else False
    peaks = {
        (choice := MicroBatchPlan(budget, is_on)): fit.computing(role, choice).total
        for is_on in _options(checkpointing, helps=True)
        for budget in budgets
    }
    if fitting := [choice for choice, peak in peaks.items() if peak <= fit.usable_bytes]:
        return min(fitting, key=lambda choice: _cost(choice, model))
    return min(peaks, key=peaks.__getitem__)


def _budgets(model: ModelMemory) -> Iterator[int]:
    """Yield candidate micro-batch budgets: the device's best size, halved repeatedly.

    The halving ends at the longest sequence, which is never split. With long prompts, the sizes of a group and of its
    halves are candidates too.
    """
    work = model.work
    yield (budget := model.hardware.micro_batch_tokens)
    while budget > work.smallest_micro_batch:
        yield (budget := budget // 2)
    samples = work.group_size if _cutting_is_costly(model) else 1
    while samples > 1:
        yield work.prompt_tokens + samples * work.response_tokens
        samples = -(-samples // 2)


def _cutting_is_costly(model: ModelMemory) -> bool:
    """Return whether cutting a group repeats a long prompt that would otherwise be computed once."""
    return model.model.is_packed and not model.work.whole_groups and model.work.prompt_tokens > _SHORT_PROMPT_TOKENS


def _cost(choice: MicroBatchPlan, model: ModelMemory) -> float:
    """Return a pass's relative time. Its fixed cost is taken to be a sixteenth of the device's best micro-batch.

    Each piece of a group that is cut repeats the prompt. Most texts are shorter than their limits, so only the square
    root of what that adds at the limits counts.
    """
    work, best, budget = model.work, model.hardware.micro_batch_tokens, choice.budget_tokens
    samples_per_piece = max((budget - work.prompt_tokens) // work.response_tokens, 1)
    pieces = -(-work.group_size // samples_per_piece) if _cutting_is_costly(model) else 1
    responses = work.group_size * work.response_tokens
    repeats = (pieces * work.prompt_tokens + responses) / (work.prompt_tokens + responses)
    size = (1 + best / 16 / min(budget, best)) * _OVERSIZE_COST ** (budget > best)
    return size * repeats**0.5 * _CHECKPOINTING_COST**choice.checkpointing


def _cache_bytes(fit: Fit, setting: float | Literal["auto"]) -> int:
    """Return the size of a KV cache that holds a step's sequences at their length limits, or as much as fits.

    With validation, it may grow up to the updates' peak memory.
    """
    if fit.sampler is None:
        return 0
    if setting != "auto":
        return max(int(setting * GIB), 1)
    sequence_bytes = fit.sampler.sequence_bytes

    def within(limit_bytes: int) -> int:
        sizes = range(_CACHE_UNIT_BYTES, limit_bytes, _CACHE_UNIT_BYTES)
        return _CACHE_UNIT_BYTES * bisect(sizes, limit_bytes, key=lambda size: fit.sampling(size).total)

    size = min(within(fit.usable_bytes), fit.sampler.work.sequences * sequence_bytes)
    if fit.validates:
        updates = [fit.computing(role, fit.choices[role]).total for role, model in fit.models.items() if model.trains]
        size = max(size, within(min(max(updates, default=fit.usable_bytes), fit.usable_bytes)))
    return max(size, sequence_bytes)


def _lasting_cache_bytes(fit: Fit, settings: Settings) -> int:
    """Return the size of a KV cache that stays during other roles' phases: at most half of what the weights leave."""
    assert fit.sampler is not None
    if settings.rollout.cache_gib != "auto":
        return _cache_bytes(fit, settings.rollout.cache_gib)
    step_bytes = fit.sampler.work.sequences * fit.sampler.sequence_bytes
    room = (fit.usable_bytes - fit.sampling(step_bytes).total) // (2 if fit.models else 1)
    return max(min(room, step_bytes), fit.sampler.sequence_bytes)


def _step_cost(fit: Fit) -> float:
    """Return a step's time, as a multiple of that of one role's updates.

    Sampling counts like those, and grows with how many times the sequences at their limits would fill the cache.
    """
    costs = [_cost(fit.choices[role], model) for role, model in fit.models.items() if model.trains]
    if fit.sampler:
        costs.append(max(fit.sampler.work.sequences * fit.sampler.sequence_bytes / fit.cache_bytes, 1) ** 0.5)
    flops = [
        6 * model.model.parameters * model.work.tokens(model.model.is_packed) * model.work.times_per_step
        for model in fit.models.values()
    ]
    return max(sum(costs), 1) + _FLOPS_PER_COPIED_BYTE * fit.copied_bytes / max(flops, default=1)
