"""`doctor`: checks the nodes and devices that a run with these settings would use."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from engine import selftest
from engine.devices.meter import matmul_tflops
from framework.errors import InputError, RunError, brief
from framework.roles import roles_of
from framework.sandbox import Limits, SandboxError, require_sandbox
from framework.settings.schema import Settings
from framework.versions import versions
from trainer.monitor.display import Display
from trainer.store.rundir import require_lasting
from workers.launch import check_request, open_site
from workers.nodes import Node
from workers.pool import Pool, broadcast
from workers.shared_dir import require_shared

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # the largest relative error that passes
_MUST_MATCH = ("windlass-rl", "torch", "transformers")
_NEWER_STACK = "Update the device's driver and torch, or try model.dtype=fp32."
_COLLECTIVES = (
    "Do not train on this back end. Update the driver and the collective library, with the same versions on every "
    "node, and check its network settings."
)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""  # advice for a failure, unless the detail already gives it
    data: dict[str, Any] = field(default_factory=dict)


def doctor(settings: Settings, as_json: bool) -> bool:
    """Run the checks, print the report, and return whether all of them passed."""
    checks = []
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Display().open() as display:
        for check in run_checks(settings):
            checks.append(check)
            display.line(f"{'ok' if check.ok else 'FAILED':<7}{check.name}: {check.detail}", "" if check.ok else "red")
            if check.fix:
                display.line(f"       {check.fix}")
        failed = sum(not check.ok for check in checks)
        display.line(f"{failed} of {len(checks)} checks failed." if failed else f"All {len(checks)} checks passed.")
    if as_json:
        print(json.dumps({"ok": not failed, "checks": [asdict(check) for check in checks]}, indent=2))
    return not failed


def run_checks(settings: Settings) -> Iterator[Check]:
    """Yield the result of each check, stopping at the first failure that later checks depend on."""
    ours = versions()
    yield Check("driver", True, _listed(ours), data={"versions": ours})
    yield _sandbox_check(settings)
    # Every pool in the settings is checked, whether or not the algorithm needs it.
    roles = list(
        dict.fromkeys([*roles_of(settings), *(r for pool in settings.cluster.pools.values() for r in pool.roles)])
    )
    with ExitStack() as stack:
        stage = "cluster"
        try:
            check_request(settings, roles)
            site = stack.enter_context(open_site(settings.cluster, roles))
            try:
                plan = site.plan()
            except InputError:
                yield from (_node_check(node, ours) for node in site.nodes())
                raise
            yield from (_node_check(node, ours) for node in site.nodes())
            stage = "workers"
            pools = site.start(plan)
        except (InputError, RunError) as error:
            yield Check(stage, False, str(error))
            return
        seated = {name: [entry._asdict() for entry in pool.seated] for name, pool in pools.items()}
        models = {entry.device_model for pool in pools.values() for entry in pool.seated}
        notes = {note for pool in pools.values() for entry in pool.seated for note in entry.notes + entry.warnings}
        detail = f"{plan}; {', '.join(sorted(models))}; {plan.device.process_group}. {' '.join(sorted(notes))}"
        yield Check("workers", True, detail.strip(), data=seated)
        yield _directory_check(settings, list(pools.values()))
        for name, pool in pools.items():
            yield from _PoolChecks(pool, settings, f" of pool {name}" if len(pools) > 1 else "").run()


def _listed(found: Any) -> str:
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _sandbox_check(settings: Settings) -> Check:
    """Try the sandbox on the driver's machine. Its lack is a failure only if the settings need it."""
    is_needed = "python" in settings.agent.tools or any(t.function == "code" for t in settings.reward.terms.values())
    try:
        require_sandbox(Limits(**settings.agent.sandbox.model_dump()))
    except SandboxError as error:
        lack = "" if is_needed else "there is none, which only the tool python and the reward code need. "
        return Check("sandbox", not is_needed, lack + " ".join(str(error).split()), data={"works": False})
    return Check("sandbox", True, "bubblewrap runs Python on the driver's machine", data={"works": True})


def _node_check(node: Node, ours: dict[str, str]) -> Check:
    def release(version: str | None) -> str:
        # ignore the build, which may differ on a head node without devices
        return (version or "none").partition("+")[0]

    differing = {n: node.versions.get(n) for n in _MUST_MATCH if release(node.versions.get(n)) != release(ours.get(n))}
    detail = f"{node}; unlike the driver, it has {_listed(differing)}" if differing and not node.failure else str(node)
    ok = not (differing or node.failure)
    return Check("node", ok, detail, "" if ok else "Install the driver's versions on every node.", asdict(node))


def _directory_check(settings: Settings, pools: list[Pool]) -> Check:
    wanted = Path(settings.run.dir or "outputs").expanduser().absolute()
    folder = next(path for path in (wanted, *wanted.parents) if path.exists())
    try:
        require_lasting(wanted)
        require_shared(pools, folder)
    except InputError as error:
        return Check("run directory", False, str(error))
    return Check("run directory", True, f"every worker can write in {folder}")


@dataclass
class _PoolChecks:
    pool: Pool
    settings: Settings
    suffix: str

    def run(self) -> Iterator[Check]:
        checks: list[tuple[str, Callable[[], tuple[bool, str, list[Any]]], str]] = [
            ("collectives", self._collectives, _COLLECTIVES),
            ("attention", self._attention, _NEWER_STACK),
            ("attention memory", self._attention_memory, _NEWER_STACK),
            ("sampling", self._sampling, _NEWER_STACK),
            ("update", self._update, f"If the collectives failed, mend those first. {_NEWER_STACK}"),
            ("matmul rate", self._matmul, _NEWER_STACK),
            *([("collective bandwidth", self._bandwidth, _COLLECTIVES)] if self.pool.size > 1 else []),
        ]
        for name, check, fix in checks:
            try:
                ok, detail, by_rank = check()
            # Any error is a finding. It may leave the ranks out of step, so it ends this pool's checks.
            except Exception as error:
                yield Check(name + self.suffix, False, brief(getattr(error, "cause", None) or error), fix)
                return
            yield Check(name + self.suffix, ok, detail, "" if ok else fix, {"by_rank": by_rank})

    def _on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        timeout_s = max(self.settings.cluster.start_timeout_s, 60)
        return broadcast(self.pool, lambda worker: function(worker.world, *arguments), timeout_s=timeout_s)

    def _where(self, rank: int) -> str:
        return f"rank {rank} on {self.pool.seated[rank].hostname}"

    def _collectives(self) -> tuple[bool, str, list[Any]]:
        wrong = self._on_ranks(selftest.wrong_collectives, self.settings.model.dtype)
        for rank, faults in enumerate(wrong):
            if faults:
                return False, f"{self._where(rank)}: {'; '.join(dict.fromkeys(faults))}", wrong
        return True, f"all-reduce, reduce-scatter and all-gather give the right values on {len(wrong)} rank(s)", wrong

    def _attention(self) -> tuple[bool, str, list[Any]]:
        return self._judged(self._on_ranks(selftest.attention_error, self.settings.model.dtype), [])

    def _attention_memory(self) -> tuple[bool, str, list[Any]]:
        results = self._on_ranks(selftest.long_attention_bytes, self.settings.model.dtype)
        peak, scores = max(results)
        detail = (
            f"{selftest.LONG_TOKENS} tokens take {peak >> 20} MiB, where all their scores would take {scores >> 20}"
        )
        return peak < scores, detail, [own for own, _ in results]

    def _sampling(self) -> tuple[bool, str, list[Any]]:
        results = self._on_ranks(selftest.sampling_error, self.settings.model.dtype)
        return self._judged([error for error, _ in results], results[0][1])

    def _update(self) -> tuple[bool, str, list[Any]]:
        results = self._on_ranks(selftest.update_error, self.settings.model.dtype, self.settings.actor)
        return self._judged([error for error, _ in results], results[0][1])

    def _judged(self, errors: list[float], declined: list[str]) -> tuple[bool, str, list[Any]]:
        setting = self.settings.model.dtype
        dtype = self._on_ranks(lambda world: world.compute_dtype(setting))[0]
        worst, limit = max(errors), _TOLERANCE[dtype]
        detail = f"differs from fp32 on the CPU by {worst:.1g} in {str(dtype).removeprefix('torch.')} (limit {limit:g})"
        detail += "" if worst <= limit else f", on {self._where(errors.index(worst))}"
        finite = [min(error, sys.float_info.max) for error in errors]  # JSON has no infinity
        return worst <= limit and not declined, "; ".join([detail, *declined]), finite

    def _matmul(self) -> tuple[bool, str, list[Any]]:
        rates = self._on_ranks(matmul_tflops, self.settings.model.dtype)
        return True, f"{min(rates):.3g} TFLOP/s on the slowest device, {max(rates):.3g} on the fastest", rates

    def _bandwidth(self) -> tuple[bool, str, list[Any]]:
        rates = self._on_ranks(selftest.all_reduce_gb_per_s)
        return True, f"{min(rates):.3g} GB/s in an all-reduce of 64 MiB", rates
