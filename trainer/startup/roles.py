"""Building the roles that the settings need, and no others, in a way that fits their devices."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from engine.sampler.backend import choose_backend, is_untried
from framework.models.adapters import AdapterSpec
from framework.models.sources import ModelSource
from framework.planning.fitting import Fit, fit_pool
from framework.planning.memory import GIB, MicroBatchPlan
from framework.rewards.classifier import ScoreScale
from framework.sampling import Backend
from framework.settings.schema import Settings
from trainer.startup.inputs import Inputs
from trainer.store.checkpoints import Checkpoint
from workers.pool import Pool, broadcast
from workers.process.worker import ModelSpec, Worker
from workers.roles.model import Cost, ModelRole, StartingAdapter
from workers.roles.rollout import RolloutRole

log = logging.getLogger("windlass")

_WORTH_COMPILING_PARAMETERS = 10**8


class Roles:
    """Each role that has a pool. Roles in one pool share its processes, and take turns on its devices."""

    actor: ModelRole  # missing in an evaluation that only samples
    rollout: RolloutRole  # missing in the offline recipes

    def __init__(
        self,
        pools: Mapping[str, Pool],
        settings: Settings,
        inputs: Inputs,
        *,
        trains: bool = True,
        leaner: dict[str, MicroBatchPlan] | None = None,
    ) -> None:
        """`leaner` outlives the workers, with the choices of roles that have run out of memory."""
        self.pools, self._samples = pools, "rollout" in pools
        self.costs: list[Cost] = []  # of the calls since it was last cleared
        backend, why = _backend(pools, settings) if self._samples else (Backend("native"), "")
        for role, pool in pools.items():  # before any model loads, which may take minutes
            broadcast(pool, Worker.require_model, inputs.source_of(role))
            broadcast(pool, Worker.seed, settings.run.seed)
        specs = {role: spec_of(role, settings, inputs.source_of(role), inputs.adapter, trains) for role in pools}
        fits: dict[str, Fit] = {}
        for pool in dict.fromkeys(pools.values()):
            own = {role: spec for role, spec in specs.items() if pools[role] is pool}
            fits |= dict.fromkeys(own, _fitted(pool, own, settings, backend, trains))

        def build(role: str) -> ModelRole | None:
            if role not in pools:
                return None
            pool, fit, compiles = pools[role], fits[role], settings.model.compile
            if compiles == "auto":
                compiles = pool.device.compiles and fit.models[role].model.parameters >= _WORTH_COMPILING_PARAMETERS
            # Half of the planned size is near enough for the compiler, and cannot run out of memory at the start.
            tuning_tokens = fit.models[role].pass_tokens(fit.choices[role]) // 2 if fit.fits else 0
            spec = replace(specs[role], choice=fit.choices[role], compiles=compiles, tuning_tokens=tuning_tokens)
            return ModelRole(role, pool, spec, leaner, self.costs)

        if actor := build("actor"):
            self.actor = actor
        self.critic = build("critic")
        self.reference: ModelRole | StartingAdapter | None = build("reference")
        if self.reference is None and trains and settings.algorithm.needs_reference:
            self.reference = StartingAdapter(self.actor)
        self.reward = build("reward")
        if self._samples:
            fit = fits["rollout"]
            backend = replace(backend, drops_weights=fit.drops_sampler_weights)
            self.rollout = RolloutRole(pools["rollout"], specs["rollout"], fit.cache_size(), backend, actor)
            log.info("rollout: %s, %s", why, self.rollout.summary)
            if settings.model.lora.path is not None:
                self.rollout.load_weights(self.actor)

    @property
    def trained(self) -> list[ModelRole]:
        return [role for role in (self.actor, self.critic) if role is not None]

    def load(self, checkpoint: Checkpoint, *, whole: bool) -> None:
        """All that was trained, or only the actor's weights."""
        for role in self.trained if whole else [self.actor]:
            role.load(checkpoint.path / role.name, with_optimizer=whole)


def spec_of(role: str, settings: Settings, source: ModelSource, adapter: AdapterSpec | None, trains: bool) -> ModelSpec:
    """`adapter` is the actor's."""
    model, temperature = settings.model, settings.rollout.temperature if settings.algorithm.is_online else 1.0
    spec = ModelSpec(source, "policy", model.dtype, model.fast_path, temperature=temperature)
    if role == "actor":
        spec = replace(spec, training=settings.actor if trains else None, adapter=adapter)
        return replace(spec, head="score") if settings.algorithm.objective == "reward_model" else spec
    if role == "critic":
        return replace(
            spec,
            head="value",
            training=settings.critic,
            adapter=adapter and adapter.for_another_model(),
            score_scale=ScoreScale.of(source) if settings.reward.model.output == "standardised" else None,
        )
    return replace(spec, head="classifier") if role == "reward" else spec


def _backend(pools: Mapping[str, Pool], settings: Settings) -> tuple[Backend, str]:
    pool = pools["rollout"]
    versions, is_alone = broadcast(pool, Worker.vllm_version), list(pools.values()).count(pool) == 1
    backend, why = choose_backend(settings.rollout, pool.device, versions, pool.devices_per_node, is_alone=is_alone)
    if backend.name == "vllm" and (version := next(filter(is_untried, versions), None)):
        log.warning(
            "Windlass was not checked against vLLM %s. A trial before training compares its log-probs.", version
        )
    if backend.sleeps and pool.size > 1 and pool.device.leaks_when_emptied:
        log.warning(
            "Beside the actor, vLLM empties torch's cache at every step, which can leak memory on several %s devices. "
            "If memory grows, give the rollout a pool of its own, or set rollout.backend=native.",
            pool.device.name,
        )
    return backend, why


def _fitted(pool: Pool, specs: Mapping[str, ModelSpec], settings: Settings, backend: Backend, trains: bool) -> Fit:
    devices = broadcast(pool, Worker.hardware, settings, backend if "rollout" in specs else None)
    hardware = min(devices, key=lambda device: device.memory_bytes)
    footprints = {role: broadcast(pool, Worker.footprint, spec)[0] for role, spec in specs.items()}
    fit = fit_pool(settings, footprints, hardware, backend, trains=trains)
    broadcast(pool, Worker.set_offload, fit.offload)
    sizes = f"{fit.peak_bytes / GIB:.1f} of {hardware.memory_bytes / GIB:.1f} GiB"
    log.info("Memory: up to %s per device, with %s", sizes, " ".join(fit.settings()))
    if not fit.fits:
        log.warning("That may not fit, if texts reach their length limits. The `plan` command says what would.")
        roomy = fit_pool(settings, footprints, replace(hardware, host_bytes=None), backend, trains=trains)
        if roomy.fits:
            log.warning(
                "It would with offload, if the host had room for %.1f GiB per device.", roomy.offloaded_bytes / GIB
            )
    return fit
