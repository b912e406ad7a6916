"""Measure the driver's own time and memory in a large step, with stand-in workers that return made-up numbers."""

import argparse
import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import benchmark_workload as workload
import numpy as np
import torch

from engine.devices import CPU, HOST, restart_peak
from engine.devices.meter import Usage
from engine.training.fsdp import UpdateResult
from framework.models.sources import find_model
from framework.planning.memory import GIB
from framework.rewards.scoring import RewardFunctions
from framework.roles import roles_of
from framework.sampling import Backend, CacheSize, Completion
from trainer.callbacks import Hooks
from trainer.recipes.choose import recipe_for
from trainer.session import Session
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs
from trainer.startup.roles import Roles, spec_of
from trainer.stopping import Stop
from trainer.store.records import Records
from workers.process.model_worker import ModelWorker
from workers.roles.model import ModelRole
from workers.roles.rollout import RolloutRole

_CHARACTERS_PER_TOKEN = 4
_ENDED_PER_CALL = 4


class MadeUpPool:
    """A stand-in for a pool. It counts its own time, which in a real run would be the workers'."""

    device, seconds = CPU, 0.0

    def __init__(self, size: int) -> None:
        self.size = self.devices_per_node = size
        self._random = np.random.default_rng(0)
        self._waiting: list[list[Any]] = [[] for _ in range(size)]
        self._sent: deque[int] = deque()

    def map(self, method: Callable[..., Any], arguments: Iterable[Any], **_: Any) -> list[Any]:
        if method is ModelWorker.changing_weights:
            return [({}, torch.bfloat16)]
        computes = method in (ModelWorker.infer, ModelWorker.update)
        return [self._answer(method, own[0]) if computes else {} for own in arguments]

    def _answer(self, method: Callable[..., Any], batch: Any) -> tuple[Any, Usage]:
        began, tokens = time.perf_counter(), len(batch.trained_T)
        answer = UpdateResult(1.0, {}, {}, tokens, 0) if method is ModelWorker.update else -torch.rand(tokens)
        self.seconds += time.perf_counter() - began
        return answer, Usage()

    def send(self, rank: int, method: Callable[..., Any], arguments: Any, role: str) -> None:
        self._waiting[rank] += arguments[0].items()
        self._sent.append(rank)

    def receive(self) -> tuple[int, Any]:
        """Finish a few of a rank's requests, as one call of a real sampler would."""
        began, waiting = time.perf_counter(), self._waiting[rank := self._sent.popleft()]
        taken = [waiting.pop() for _ in range(min(len(waiting), _ENDED_PER_CALL))]
        ended = {key: self._completion(request.params.max_new_tokens) for key, request in taken}
        self.seconds += time.perf_counter() - began
        return rank, (ended, Usage())

    def _completion(self, tokens: int) -> Completion:
        ids, log_probs = (
            self._random.integers(1000, size=tokens, dtype=np.int32),
            -self._random.random(tokens, np.float32),
        )
        return Completion(ids, log_probs, "length", "x" * (_CHARACTERS_PER_TOKEN * tokens - int(ids[0]) % tokens))


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 1024), ("samples", 16), ("tokens", 4096), ("ranks", 64), ("steps", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    (file := scratch / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Question {row}. " * 30}) + "\n" for row in range(arguments.rows))
    )
    overrides = [f"model.path={find_model('model', workload.MODEL).folder}", f"data.train_files={file}"]
    overrides += [f"rollout.samples_per_prompt={arguments.samples}", f"rollout.max_new_tokens={arguments.tokens}"]
    overrides += [f"reward.function={workload.__file__}:reward", f"algorithm.kl_loss_coef={workload.KL_LOSS_COEF}"]
    settings = compose([*overrides, *arguments.settings])
    inputs, roles = read_inputs(settings), Roles({}, settings, read_inputs(settings), trains=False)
    pool: Any = MadeUpPool(arguments.ranks)
    for role in roles_of(settings):
        spec = spec_of(role, settings, inputs.policy, None, trains=True)
        if role == "rollout":
            roles.rollout = RolloutRole(pool, spec, CacheSize(0), Backend("native"))
        else:
            setattr(roles, role, ModelRole(role, pool, spec))
    with RewardFunctions(settings.reward) as rewards:
        rewards.start(settings.reward.terms)
        no_directory: Any = None
        session = Session(settings=settings, inputs=inputs, directory=no_directory, rewards=rewards, stop=Stop())
        recipe = recipe_for(session, roles, Hooks(), arguments.steps)
        restart_peak(HOST)
        for step in range(1, arguments.steps + 1):
            pool.seconds, began = 0.0, time.perf_counter()
            samples, metrics, _ = recipe.step(step, list(range(arguments.rows)))
            tokens = len(Records(samples)) * arguments.tokens
            seconds = time.perf_counter() - began - pool.seconds
            phases = ", ".join(f"{name[9:]} {s:.1f}" for name, s in metrics.items() if name.startswith("timing_s/"))
            print(
                f"Step {step}: {seconds:.1f} s and {restart_peak(HOST) / GIB:.1f} GiB for {tokens:,} tokens on "
                f"{os.cpu_count()} cores. With the stand-ins' {pool.seconds:.1f} s: {phases}",
                flush=True,
            )
            del samples


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
