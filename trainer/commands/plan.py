"""`plan`: whether a run fits, from its models' configs alone."""

import json
import math
import sys
from contextlib import redirect_stdout
from typing import Any

from framework.agents.slots import processes_for_episodes
from framework.data.mixing import planned, planned_lines
from framework.models.sources import quiet_transformers
from framework.planning.fitting import USABLE_SHARE, Fit, work_of
from framework.planning.memory import GIB, KINDS
from framework.settings.schema import Settings
from trainer.commands.forecast import Forecast, Forecaster, PoolForecast, export_bytes
from trainer.monitor.display import Display


def plan(settings: Settings, as_json: bool) -> None:
    quiet_transformers()
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Display().open() as display:
        forecaster = Forecaster(settings)
        forecast = forecaster.forecast(settings)
        report = _report(settings, forecast) | {"would_fit_with": [] if forecast.fits else forecaster.remedies()}
        report["commits"] = {source.name: source.revision for source in forecaster.sources.values() if source.revision}
        if not as_json:
            for line in _lines(report):
                display.line(line)
    if as_json:
        print(json.dumps(report, indent=2))


def _gib(size: float) -> float:
    return round(size / GIB, 3)


def _report(settings: Settings, forecast: Forecast) -> dict[str, Any]:
    ranks = forecast.pools[0].shape.size
    step, update = work_of("actor", settings, 1, is_update=False), work_of("actor", settings, ranks, is_update=True)
    rows, is_packed = settings.data.rows_per_step, forecast.pools[0].fit.models["actor"].model.is_packed
    rows_per_update = min(settings.actor.rows_per_update or rows, rows)
    budget = max(forecast.pools[0].fit.choices["actor"].budget_tokens, update.smallest_micro_batch)
    return {
        "fits": forecast.fits,
        "peak_gib_per_device": _gib(max(pool.fit.peak_bytes for pool in forecast.pools)),
        "device": forecast.device,
        "dtype": "bf16" if forecast.pools[0].fit.hardware.itemsize == 2 else "fp32",
        "batch": {
            "rows_per_step": rows,
            "sequences_per_step": step.sequences,
            "tokens_per_sequence": step.sequence_tokens,
            "tokens_per_step": step.tokens(is_packed),
            "updates_per_step": -(-rows // rows_per_update) * settings.actor.epochs_per_step,
            "sequences_per_update_and_device": update.sequences,
            "tokens_per_update_and_device": update.tokens(is_packed),
            "micro_batches_per_update": -(-update.tokens(is_packed) // budget),
        },
        "data": planned(settings.data),
        **({"agent": _agent_report(settings, forecast, step.sequences)} if settings.agent.is_on else {}),
        "export": {"every": settings.run.export_every, "gib": _gib(export_bytes(settings, forecast.pools[0].fit))},
        "pools": [_pool_report(pool) for pool in forecast.pools],
    }


def _agent_report(settings: Settings, forecast: Forecast, episodes: int) -> dict[str, Any]:
    agent = settings.agent
    nodes = settings.cluster.nodes + sum(pool.nodes for pool in settings.cluster.pools.values()) if agent.spread else 1
    at_once, has_tools = min(episodes, agent.concurrency), any(not one.startswith("mcp:") for one in agent.tools)
    if agent.environment or agent.program:
        at_once = min(at_once, nodes * processes_for_episodes(agent.processes, has_tools=has_tools))
    sampling = next(pool for pool in forecast.pools if "rollout" in pool.shape.roles)
    cache, replicas = _cache_report(sampling.fit), sampling.shape.size // settings.rollout.tensor_parallel_size
    return {
        "cached_at_the_limit": cache and replicas * cache["sequences_at_the_limit"],
        "episodes_at_once": at_once,
        "processes_per_node": min(agent.processes, -(-at_once // nodes)),
        "may_fork": bool(agent.program),
    }


def _agent_lines(agent: dict[str, Any] | None) -> list[str]:
    if agent is None:
        return []
    limit = "A sequence holds all turns of an episode, and its results."
    if agent["may_fork"]:
        limit += (
            " Each time that the program rewrites its history adds a sequence, which takes time but no more memory."
        )
    if (cached := agent["cached_at_the_limit"]) and cached < agent["episodes_at_once"]:
        limit += (
            f" The samplers' caches hold {cached} episodes at the length limit. If episodes get that long, earlier "
            "turns are evicted and computed again; a lower agent.concurrency avoids that."
        )
    return [
        f"The agent: up to {agent['episodes_at_once']} episodes at once, in about {agent['processes_per_node']} "
        f"processes on a node, whose memory is not counted. {limit}"
    ]


def _pool_report(pool: PoolForecast) -> dict[str, Any]:
    shape, fit = pool.shape, pool.fit
    return {
        "name": shape.name,
        "roles": list(shape.roles),
        "nodes": shape.nodes,
        "devices_per_node": shape.devices_per_node,
        "fits": fit.fits,
        "peak_gib": _gib(fit.peak_bytes),
        "memory_gib": _gib(fit.hardware.memory_bytes),
        "choices": fit.settings(),
        "cache": _cache_report(fit),
        "guessed_roles": [role for role, model in fit.models.items() if model.model.is_guess],
        "phases": {
            phase.name: {role: {kind: _gib(size) for kind, size in held.items()} for role, held in phase.held.items()}
            for phase in fit.phases
        },
        "host_gib_per_node": {part: _gib(size) for part, size in pool.host_bytes.items()},
    }


def _cache_report(fit: Fit) -> dict[str, Any] | None:
    if (sampler := fit.sampler) is None or not sampler.has_blocks:
        return None
    tokens = sampler.cache_tokens(fit.cache_bytes)
    return {
        "gib": _gib(fit.cache_bytes),
        "tokens": tokens,
        "sequences_at_the_limit": tokens // sampler.sequence_tokens,
        "most_sequences": sampler.most_sequences(fit.cache_bytes),
    }


def _lines(report: dict[str, Any]) -> list[str]:
    batch = report["batch"]
    lines = [
        f"On {report['device']} in {report['dtype']}, with every text at its length limit.",
        "",
        f"A step: {batch['rows_per_step']} rows, {batch['sequences_per_step']} sequences of up to "
        f"{batch['tokens_per_sequence']} tokens, {batch['tokens_per_step']:,} tokens to compute, "
        f"{batch['updates_per_step']} update(s).",
        *planned_lines(report["data"]),
        *_agent_lines(report.get("agent")),
        f"An update, on each device: {batch['sequences_per_update_and_device']} sequences, "
        f"{batch['tokens_per_update_and_device']:,} tokens, {batch['micro_batches_per_update']} micro-batch(es).",
    ]
    lines += [f"{name} is at commit {commit}." for name, commit in report["commits"].items()]
    if every := report["export"]["every"]:
        lines.append(f"An export every {every} step(s) takes {report['export']['gib']:.1f} GiB, and all are kept.")
    for pool in report["pools"]:
        lines += ["", *_pool_lines(pool)]
    if report["fits"]:
        return [*lines, "", "It fits."]
    remedies = [f"  {' '.join(overrides)}" for overrides in report["would_fit_with"]]
    if any(pool["peak_gib"] > USABLE_SHARE * pool["memory_gib"] for pool in report["pools"]):
        lines += ["", f"It would take devices of {math.ceil(report['peak_gib_per_device'] / USABLE_SHARE)} GiB."]
    return [*lines, "", "It does not fit." + " Any one of these lines would make it fit:" * bool(remedies), *remedies]


def _pool_lines(pool: dict[str, Any]) -> list[str]:
    def row(title: str, cells: list[Any]) -> str:
        return f"{title:<18}" + "".join(f"{cell:>12}" for cell in cells)

    lines = [
        f"Pool {pool['name']}: {pool['nodes']} node(s) x {pool['devices_per_node']} for {', '.join(pool['roles'])}",
        f"With {' '.join(pool['choices'])}",
        "",
        row("GiB per device", [*KINDS, "total"]),
    ]
    for name, roles in pool["phases"].items():
        totals = [sum(held.get(kind, 0) for held in roles.values()) for kind in KINDS]
        parts = {
            f"  {role}": [held.get(kind, 0) for kind in KINDS] for role, held in roles.items() if role != "process"
        }
        for title, sizes in ({name: totals} | parts).items():
            lines.append(row(title, [f"{size:.2f}" if size else "" for size in (*sizes, sum(sizes))]))
    for role in pool["guessed_roles"]:
        lines.append(f"The {role}'s model does not run without data, so its activations are a guess.")
    if cache := pool["cache"]:
        lines += [
            "",
            f"Each sampler's cache holds {cache['tokens']:,} tokens in {cache['gib']:.1f} GiB, and a sequence takes "
            "only what it has so far.",
            f"That is {cache['sequences_at_the_limit']} sequence(s) at the length limit. Up to "
            f"{cache['most_sequences']} run at a time, and they share the prefixes that they have in common.",
        ]
    host = pool["host_gib_per_node"]
    return [
        *lines,
        "",
        f"Peak: {pool['peak_gib']:.1f} GiB of {pool['memory_gib']:.1f}, of which a plan uses {USABLE_SHARE:.0%}.",
        f"Host, per node: {sum(host.values()):.1f} GiB ("
        + ", ".join(f"{part.replace('_', ' ')} {size:.1f}" for part, size in host.items() if size)
        + ").",
    ]
