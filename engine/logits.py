"""Log-probs and entropy from hidden states, a chunk of tokens at a time, so that the logits never exist whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass(frozen=True)
class LogitTransform:
    """What happens to logits after the output layer: a factor, a soft cap, and the sampling temperature."""

    factor: float
    softcap: float | None
    temperature: float

    @classmethod
    def of(cls, config: Any, temperature: float) -> "LogitTransform":
        """The names are Cohere's, Granite's and Gemma's. The probe catches a model that has others."""
        factor = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(factor, getattr(config, "final_logit_softcapping", None), temperature)

    def apply(self, logits: Tensor) -> tuple[Tensor, Tensor | float]:
        """The result in fp32, and its derivative. May overwrite `logits`."""
        logits, slope = logits.float(), self.factor / self.temperature
        if self.softcap is None:
            return (logits if slope == 1 else logits.mul_(slope)), slope
        capped = logits.mul_(self.factor / self.softcap).tanh_()
        return capped * (self.softcap / self.temperature), (1 - capped.square()).mul_(slope)


def log_probs_and_entropy(logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits_NV.log_softmax(-1)
    # A head may forbid tokens with -inf, which times a probability of 0 is NaN.
    entropy = -(log_probs.exp() * log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)
    return log_probs.gather(1, targets_N[:, None])[:, 0].clone(), entropy  # FSDP2 warns of an output that is a view


class ChunkedHead(torch.autograd.Function):
    """`log_probs_and_entropy` of a linear layer's transformed output. Backward computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_NH: Tensor,
        weight_VH: Tensor,
        bias_V: Tensor | None,
        targets_N: Tensor,
        transform: LogitTransform,
        chunk_logits: int,
    ) -> tuple[Tensor, Tensor]:
        rows = max(chunk_logits // len(weight_VH), 1)
        ctx.chunks = [slice(first, first + rows) for first in range(0, len(hidden_NH), rows)]
        log_probs_N, entropy_N = (hidden_NH.new_empty(len(hidden_NH), dtype=torch.float32) for _ in range(2))
        for chunk in ctx.chunks:
            log_probs = transform.apply(linear(hidden_NH[chunk], weight_VH, bias_V))[0].log_softmax(-1)
            log_probs_N[chunk] = log_probs.gather(1, targets_N[chunk, None])[:, 0]
            entropy_N[chunk] = -log_probs.exp().mul_(log_probs).sum(-1)
        ctx.save_for_backward(hidden_NH, weight_VH, bias_V, targets_N, entropy_N)
        ctx.transform = transform
        ctx.set_materialize_grads(False)
        return log_probs_N, entropy_N

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden_NH, weight_VH, bias_V, targets_N, entropy_N = ctx.saved_tensors
        d_log_probs_N, d_entropy_N = torch.zeros_like(entropy_N) if grads[0] is None else grads[0], grads[1]
        d_hidden = torch.empty_like(hidden_NH)
        d_weight = torch.zeros_like(weight_VH, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias_V, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            hidden, d_log_probs = hidden_NH[chunk], d_log_probs_N[chunk, None]
            logits, slope = ctx.transform.apply(linear(hidden, weight_VH, bias_V))
            # By logit i, the target's log-prob changes by [i is the target] - p_i, the entropy by -p_i (log p_i + H).
            factor = d_log_probs
            if d_entropy_N is not None:
                factor = factor + d_entropy_N[chunk, None] * (logits.log_softmax(-1) + entropy_N[chunk, None])
            d_logits = logits.softmax(-1).mul_(-factor).scatter_add_(1, targets_N[chunk, None], d_log_probs)
            if isinstance(slope, Tensor) or slope != 1:
                d_logits.mul_(slope)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(hidden.dtype)
            d_hidden[chunk] = d_logits @ weight_VH
            if d_weight is not None and d_weight.dtype == hidden.dtype:
                d_weight.addmm_(d_logits.T, hidden)
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden
        return d_hidden, d_weight, d_bias, None, None, None
