"""Running parts of Windlass from a test."""

import functools
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from engine.model.spec import ModelSpec
from framework.agents.agent import open_agent
from framework.batch import Batch
from framework.models.sources import find_model
from framework.planning.memory import MicroBatchPlan
from framework.rewards.scoring import RewardFunctions
from framework.roles import roles_of
from framework.sampling import Backend, CacheSize, Request
from trainer.callbacks import Hooks
from trainer.recipes.choose import recipe_for
from trainer.session import Session
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs
from trainer.startup.roles import Roles
from trainer.stopping import Stop
from workers.launch import open_site
from workers.pool import broadcast
from workers.roles.model import ModelRole
from workers.roles.rollout import RolloutRole

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parents[1]
REWARDS = SUPPORT / "user_rewards.py"


@functools.cache
def settings_of(*overrides):
    """Compose the settings, with placeholders for those that have no default."""
    return compose(["model.path=model", "data.train_files=train.jsonl", "reward.function=gsm8k", *overrides])


@contextmanager
def pool_of(*overrides):
    with open_site(settings_of(*overrides).cluster, ["actor"]) as site:
        yield site.start(site.plan())["main"]


def tiny_run(folder, rows_file, *overrides):
    """Return the overrides of a short run on a tiny model."""
    return [
        f"model.path={folder}",
        f"data.train_files={rows_file}",
        f"reward.function={REWARDS}:varied",
        "model.dtype=fp32",
        "reward.processes=1",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=14",
        *overrides,
    ]


def offline_run(recipe, folder, file, *overrides):
    return [f"recipe={recipe}", f"model.path={folder}", f"data.train_files={file}", "model.dtype=fp32", *overrides]


@contextmanager
def recipe_on(pool, overrides, total_steps=10, **changed_inputs):
    """Yield a recipe, its roles and its settings: the real step on real workers, without the loop around it."""
    settings = compose(overrides)
    with RewardFunctions(settings.reward) as rewards, open_agent(settings) as agent:
        has_functions = settings.scores_by_source or not settings.reward.is_by_source
        rewards.start(settings.reward.terms if settings.algorithm.is_online and has_functions else {})
        inputs = replace(read_inputs(settings, agent=agent), **changed_inputs)
        roles = Roles(dict.fromkeys(roles_of(settings), pool), settings, inputs)
        session = Session(settings=settings, inputs=inputs, directory=None, rewards=rewards, stop=Stop())
        yield recipe_for(session, roles, Hooks(), total_steps), roles, settings


def with_record(pool, **changes):
    pool.worker.world.device = replace(pool.device, **changes)


def spec_of(folder, head="policy", budget_tokens=2048, **changes):
    fields = {"dtype": "fp32", "fast_path": True, "micro_batch": MicroBatchPlan(budget_tokens)} | changes
    return ModelSpec(source=find_model("model.path", str(folder)), head=head, **fields)


def role_on(pool, folder, head="policy", **changes):
    return ModelRole("actor", pool, spec_of(folder, head, **changes))


def sampler_on(pool, folder, cache_bytes=2**26, backend="native", tensor_parallel_size=1, actor=None, **changes):
    """Given an actor, it drops its weights whenever it leaves the device."""
    cache = CacheSize(cache_bytes, kv_bytes=cache_bytes, sequences=256, sequence_tokens=512)
    chosen = Backend(backend, tensor_parallel_size, drops_weights=actor is not None)
    return RolloutRole(pool, spec_of(folder, **changes), cache, chosen, actor)


@dataclass(frozen=True)
class Group:
    """A prompt, and a seed for each response that is wanted."""

    prompt_ids: list
    seeds: list


def generate(sampler, groups, params):
    """Return each group's completions."""
    requests = [Request(group.prompt_ids, seed, params) for group in groups for seed in group.seeds]
    completions = iter(sampler.generate(requests))
    return [[next(completions) for _ in group.seeds] for group in groups]


def ids_in(episode):
    (sequence,) = episode.sequences
    return sequence.ids_T.tolist()


def log_probs_in(episode):
    (sequence,) = episode.sequences
    return sequence.log_probs_T.tolist()


# What runs in a worker is a lambda or a nested function, which Ray sends whole: workers can't import this module.


def paths_of(pool, role):
    """Return whether attention is packed and whether the head is chunked. All ranks have to agree."""
    (path,) = set(broadcast(pool, lambda worker: worker.models[role].engine.network.path))
    return path.packed, path.chunked_head


def sampler_is_batched(pool):
    (batched,) = set(broadcast(pool, lambda worker: worker.rollout.sampler.batched))
    return batched


def weights_of(pool, role):
    def gather(worker):
        parameters = worker.models[role].engine.network.named_parameters()
        with worker.residency.holding(role):
            return {name: parameter.detach().full_tensor().cpu().clone() for name, parameter in parameters}

    return broadcast(pool, gather)[0]


def record_updates(pool, role):
    """Return a function that gives, for each optimizer step since, the whole weights and gradients before it."""

    def install(worker):
        engine = worker.models[role].engine
        engine.recorded = []

        def record(*_):
            parameters = dict(engine.network.named_parameters())
            weights = {name: p.detach().full_tensor().cpu().clone() for name, p in parameters.items()}
            engine.recorded.append(
                (weights, {n: p.grad.full_tensor().cpu().clone() for n, p in parameters.items() if p.requires_grad})
            )

        engine.optimizer.register_step_pre_hook(record)

    broadcast(pool, install)
    return lambda: broadcast(pool, lambda worker: worker.models[role].engine.recorded)[0]


def running_out(role, where, is_too_much, ranks=(0,)):
    """Return a call that makes a worker fail between two layers whenever `is_too_much(pass, tokens, engine)`."""

    def install(worker):
        engine, passes = worker.models[role].engine, []
        forward = engine._forward

        def fail(*_):
            raise torch.OutOfMemoryError("out of memory, in a test")

        def in_backward(module, arguments):
            arguments[0].register_hook(fail)

        def watched(network, batch):
            passes.append(None)
            tokens = len(batch.prompt_ids) + len(batch.response_ids_T)
            is_struck = torch.is_grad_enabled() != (where == "inference") and worker.world.rank in ranks
            if is_struck and is_too_much(len(passes), tokens, engine):
                layer = next(module for name, module in network.named_modules() if name.endswith("layers.1.mlp"))
                layer.register_forward_pre_hook(in_backward if where == "backward" else fail)
            return forward(network, batch)

        engine._forward = watched

    return install


def load(module, weights, prefix=""):
    for name, parameter in module.named_parameters():
        parameter.data = weights[prefix + name].clone()
        parameter.grad = None
    return module


def gradient_error(module, found, prefix=""):
    """Return the largest relative error of any parameter's gradient. Some, such as a key bias's, are zero."""
    expected = {
        prefix + name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad
    }
    assert found.keys() == expected.keys()
    total = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert total > 1e-3
    return max(
        ((found[name] - expected[name]).norm() / (expected[name].norm() + 1e-3 * total)).item() for name in found
    )


def random_batch(seed, *, prompts=4, samples=4, longest=14, vocabulary=40, opening=0):
    rng = random.Random(seed)

    def tokens():
        return [rng.randrange(vocabulary) for _ in range(rng.randint(1, longest))]

    groups = [[tokens() for _ in range(rng.randint(1, samples))] for _ in range(prompts)]
    shared = [rng.randrange(vocabulary) for _ in range(opening)]
    return Batch.of([shared + tokens() for _ in groups], groups)


def pairs_of(batch):
    """Return each sequence as (prompt ids, response ids)."""
    prompts = batch.prompts()
    return [(prompts[p].tolist(), r.tolist()) for p, r in zip(batch.prompt_of_S, batch.responses(), strict=True)]


def assert_near(found, expected, atol=1e-4):
    found, expected = torch.as_tensor(found).double(), torch.as_tensor(expected).double()
    torch.testing.assert_close(found, expected, rtol=0, atol=atol)


def wait_for(condition, timeout_s=200):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.3)
    return result


def expanded_names(table):
    """Return the metrics in the first column of a Markdown table, where `a/{b,c}` stands for two."""

    def expand(pattern):
        if not (match := re.search(r"\{(.*?)\}", pattern)):
            return {pattern}
        return {name for part in match[1].split(",") for name in expand(pattern.replace(match[0], part, 1))}

    patterns = [name for cell in re.findall(r"(?m)^\|(.*?)\|", table) for name in re.findall("`(.*?)`", cell)]
    return {name for pattern in patterns for name in expand(pattern)}


def page_in_browser(file, scratch):
    """Return the body of a report as Chromium has built it."""
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
    command = [*browser, f"--user-data-dir={scratch}/browser", "--dump-dom", file.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>Windlass report</title>" in dom
    return dom[dom.index("<h1>") : dom.index("<script>", dom.index("<h1>"))]


def run_trainer(*arguments, cwd, command=(sys.executable, "-m", "trainer"), **options):
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600, **options
    )
