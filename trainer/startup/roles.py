"""Building the roles that the settings need, and no others, in a way that fits their devices."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from engine.model.spec import ModelSpec
from engine.sampler.backend import choose_backend, is_untried
from framework.algorithms.needs import needs_of
from framework.errors import InputError
from framework.models.adapters import AdapterSpec
from framework.models.sources import ModelSource
from framework.planning.fitting import Fit, fit_pool
from framework.planning.memory import GIB, MicroBatchPlan
from framework.rewards.classifier import ScoreScale
from framework.roles import ROLES
from framework.sampling import Backend
from framework.settings.schema import Settings
from trainer.startup.inputs import Inputs
from trainer.store.checkpoints import Checkpoint
from workers.pool import Pool
from workers.roles.devices import Devices
from workers.roles.model import ModelRole, StartingAdapter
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
        leaner: Mapping[str, MicroBatchPlan] | None = None,
    ) -> None:
        """Build the roles. `leaner` has the micro-batch plans of roles that ran out of memory on earlier workers."""
        self.pools = pools
        backend, why = _backend(pools, settings) if "rollout" in pools else (Backend("native"), "")
        for role, pool in pools.items():  # check all roles first, since loading a model may take minutes
            Devices(pool).prepare(inputs.source_of(role), settings.run.seed)
        specs = {role: spec_of(role, settings, inputs.source_of(role), inputs.adapter, trains=trains) for role in pools}
        fits: dict[str, Fit] = {}
        for pool in dict.fromkeys(pools.values()):
            own = {role: spec for role, spec in specs.items() if pools[role] is pool}
            fits |= dict.fromkeys(own, _fitted(pool, own, settings, backend, trains))
        self.models: dict[str, ModelRole] = {}
        for role in (role for role in ROLES if role in pools and role != "rollout"):
            spec = _with_fit(role, specs[role], fits[role], pools[role], settings)
            spec = replace(spec, micro_batch=(leaner or {}).get(role, spec.micro_batch))
            self.models[role] = ModelRole(role, pools[role], spec)
        if actor := self.models.get("actor"):
            self.actor = actor
        self.critic, self.reward = self.models.get("critic"), self.models.get("reward")
        self.reference: ModelRole | StartingAdapter | None = self.models.get("reference")
        if self.reference is None and trains and "reference" in needs_of(settings.algorithm):
            self.reference = StartingAdapter(self.actor)
        if "rollout" in pools:
            fit = fits["rollout"]
            backend = replace(backend, drops_weights=fit.drops_sampler_weights)
            self.rollout = RolloutRole(pools["rollout"], specs["rollout"], fit.cache_size(), backend, actor)
            log.info("rollout: %s, %s", why, self.rollout.summary)
            if settings.model.lora.path is not None:
                self.rollout.load_weights(self.actor)

    def leaner_plans(self) -> dict[str, MicroBatchPlan]:
        """Return the plans of the roles that have run out of memory on these workers."""
        return {name: role.spec.micro_batch for name, role in self.models.items() if role.has_run_out_of_memory}

    @property
    def trained(self) -> list[ModelRole]:
        return [role for name, role in self.models.items() if ROLES[name].is_trained]

    def load(self, checkpoint: Checkpoint, *, whole: bool) -> None:
        """Load every trained role with its optimizer if `whole` is set, and otherwise only the actor's weights."""
        for role in self.trained if whole else [self.actor]:
            if not (checkpoint.path / role.name).is_dir():
                raise InputError(
                    f"{checkpoint.path} has no {role.name}, which the algorithm now needs. Start a new run."
                )
            role.load(checkpoint.path / role.name, with_optimizer=whole)


def spec_of(
    role: str, settings: Settings, source: ModelSource, adapter: AdapterSpec | None, *, trains: bool
) -> ModelSpec:
    """Describe a role's model, before it is fitted to its devices. `adapter` is the actor's."""
    spec = ModelSpec(
        source=source,
        head=ROLES[role].head,
        dtype=settings.model.dtype,
        fast_path=settings.model.fast_path,
        training=getattr(settings, role) if trains and ROLES[role].is_trained else None,
        temperature=settings.rollout.temperature if settings.algorithm.is_online else 1.0,
    )
    if role == "actor":
        return replace(
            spec, adapter=adapter, head="score" if settings.algorithm.objective == "reward_model" else spec.head
        )
    if spec.head == "value":
        scale = ScoreScale.of(source) if settings.reward.model.output == "standardised" else None
        return replace(spec, adapter=adapter and adapter.for_another_model(), score_scale=scale)
    return spec


def _with_fit(role: str, spec: ModelSpec, fit: Fit, pool: Pool, settings: Settings) -> ModelSpec:
    compiles, plan = settings.model.compile, fit.choices[role]
    if compiles == "auto":
        compiles = pool.device.compiles and fit.models[role].model.parameters >= _WORTH_COMPILING_PARAMETERS
    # Compile at half of the planned size, which is close enough to tune for and cannot run out of memory at the start.
    tuning_tokens = fit.models[role].pass_tokens(plan) // 2 if fit.fits else 0
    return replace(spec, micro_batch=plan, compiles=compiles, tuning_tokens=tuning_tokens)


def _backend(pools: Mapping[str, Pool], settings: Settings) -> tuple[Backend, str]:
    pool = pools["rollout"]
    versions, is_alone = Devices(pool).vllm_versions(), list(pools.values()).count(pool) == 1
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
    devices = Devices(pool)
    hardware = devices.smallest(settings, backend if "rollout" in specs else None)
    footprints = {role: devices.footprint(spec) for role, spec in specs.items()}
    fit = fit_pool(settings, footprints, hardware, backend, trains=trains)
    devices.set_offload(fit.offload)
    sizes = f"{fit.peak_bytes / GIB:.1f} of {hardware.memory_bytes / GIB:.1f} GiB"
    log.info("Memory: up to %s per device, with %s", sizes, " ".join(fit.settings()))
    if not fit.fits:
        log.warning("That may not fit, if texts reach their length limits. The `plan` command says what would.")
        roomy = fit_pool(settings, footprints, replace(hardware, host_bytes=None), backend, trains=trains)
        if roomy.fits:
            log.warning(
                "It would fit with offload, if the host had room for %.1f GiB per device.", roomy.offloaded_bytes / GIB
            )
    return fit
