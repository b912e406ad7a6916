"""Applying each request's temperature inside vLLM.

vLLM's log-probs are either before the temperature or after top-k and top-p, and ours lie in between. So the logits get
the temperature as they leave the model, and vLLM samples at 1 and reports "raw" log-probs.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framework.batch import sent_to
from framework.errors import RunError


class Temperatures:
    """Scales the logits by each request's temperature. While all are equal, vLLM's batch order does not matter."""

    def __init__(self, llm: Any) -> None:
        self._by_request: dict[str, float] = {}  # by vLLM's own id
        self._counts: Counter[float] = Counter()
        self._batch: Any = None
        self.was_applied = False
        llm.collective_rpc(self._hook)

    def add(self, request_id: str, temperature: float) -> None:
        self._by_request[request_id] = temperature or 1.0
        self._counts[temperature or 1.0] += 1

    def remove(self, request_id: str) -> None:
        self._counts -= Counter([self._by_request.pop(request_id)])

    def _hook(self, worker: Any) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        self._runner = runner = worker.model_runner
        for module in worker.get_model().modules():
            if isinstance(module, LogitsProcessor):
                module.register_forward_hook(self._temper)
        # The first of vLLM's two model runners keeps its batch. The second hands it to this method, which has no hook.
        if not hasattr(runner, "input_batch") and (sample := getattr(runner, "sample", None)):

            def noting_batch(*arguments: Any, **options: Any) -> Any:
                self._batch = next((part for part in (*arguments, *options.values()) if hasattr(part, "req_ids")), None)
                return sample(*arguments, **options)

            runner.sample = noting_batch

    def _temper(self, module: Any, inputs: Any, logits: Tensor | None) -> Tensor | None:
        self.was_applied = True
        if logits is None or self._counts.keys() <= {1.0}:
            return logits
        if len(self._counts) == 1:
            return logits.float() / next(iter(self._counts))
        request_ids: Sequence[str] = getattr(getattr(self._runner, "input_batch", self._batch), "req_ids", ())
        if len(request_ids) != len(logits):
            raise RunError("This vLLM cannot sample at several temperatures at once. Use rollout.backend=native.")
        by_row = torch.tensor(
            [self._by_request.get(request_id, 1.0) for request_id in request_ids], dtype=torch.float32
        )
        return logits.float() / sent_to(by_row, logits.device)[:, None]
