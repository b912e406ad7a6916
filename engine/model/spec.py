"""The description from which a worker builds a role's model."""

from dataclasses import dataclass, field

import torch

from engine.model.networks import Classifier, Network, Policy, RewardHead, Value
from engine.model.pretrained import Pretrained
from framework.models.adapters import AdapterSpec
from framework.models.sources import ModelSource
from framework.planning.memory import MicroBatchPlan
from framework.rewards.classifier import ScoreScale
from framework.roles import Head
from framework.settings.schema import TrainingSettings


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    source: ModelSource
    head: Head = "policy"
    dtype: str  # as in model.dtype
    fast_path: bool = True
    micro_batch: MicroBatchPlan = field(default_factory=lambda: MicroBatchPlan(budget_tokens=1))
    training: TrainingSettings | None = None  # None keeps the model frozen
    temperature: float = 1.0
    adapter: AdapterSpec | None = None
    score_scale: ScoreScale | None = None  # for a value head that is initialised from a reward model
    compiles: bool = False
    tuning_tokens: int = 0  # the size of the micro-batch for which the compiler tunes its kernels

    def pretrained(self, *, to_save: bool = False) -> Pretrained:
        """Open the model's files on this node."""
        source = self.source.on_this_node()
        classifier = self.head == "score" or (self.head != "policy" and source.is_classifier())
        return Pretrained(source, classifier=classifier, to_save=to_save)

    def network(self, pretrained: Pretrained, dtype: torch.dtype, *, chunk_logits: int) -> Network:
        """Put this spec's head on the model."""
        if self.head == "policy":
            return Policy(pretrained, dtype, temperature=self.temperature, chunk_logits=chunk_logits)
        if self.head == "value":
            return Value(pretrained, dtype, score_scale=self.score_scale)
        return RewardHead(pretrained, dtype) if self.head == "score" else Classifier(pretrained, dtype)

    def summary(self, dtype: torch.dtype, notes: list[str]) -> str:
        """Return a line that says how the model computes, given the probe's notes."""
        path = "; ".join(notes) or ("fast path" if self.fast_path else "plain path")
        return f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, {path}"
