"""Log-probs and entropy from hidden states, a slice of the vocabulary at a time: the logits never exist whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_ALIGNMENT = 256  # a chunk's width is a multiple of this


@dataclass(frozen=True)
class LogitTransform:
    """After the output layer, logits get a factor, a soft cap and the sampling temperature."""

    factor: float
    softcap: float | None
    temperature: float

    @classmethod
    def of(cls, config: Any, temperature: float) -> "LogitTransform":
        """Read Cohere's, Granite's and Gemma's settings. The probe catches a model that has others."""
        factor = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(factor, getattr(config, "final_logit_softcapping", None), temperature)

    def apply(self, logits: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the transformed logits in fp32, and their derivative. This may overwrite `logits`."""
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
    """This fuses a linear layer with `log_probs_and_entropy`. Backward computes each chunk's logits again."""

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
        columns = max(chunk_logits // max(len(hidden_NH), 1), 1)
        columns -= columns % _ALIGNMENT if columns > _ALIGNMENT else 0
        ctx.chunks = [slice(first, first + columns) for first in range(0, len(weight_VH), columns)]
        target_logits_N, parts = hidden_NH.new_zeros(len(hidden_NH), dtype=torch.float32), []
        for chunk in ctx.chunks:
            logits, _ = transform.apply(linear(hidden_NH, weight_VH[chunk], None if bias_V is None else bias_V[chunk]))
            places, is_here = _places(targets_N, chunk.start, logits.shape[1])
            target_logits_N += (logits.gather(1, places) * is_here)[:, 0]
            top = logits.amax(-1)
            weights = logits.sub_(top[:, None]).exp()
            parts.append(torch.stack([top, weights.sum(-1), weights.mul_(logits).sum(-1)]))
        tops, totals, moments = torch.stack(parts, 1)  # each has the shape (chunks, tokens)
        top_N = tops.amax(0)
        factors = (tops := tops - top_N).exp()
        total_N = (factors * totals).sum(0)
        entropy_N = total_N.log() - (factors * (moments + tops * totals)).sum(0) / total_N
        ctx.save_for_backward(hidden_NH, weight_VH, bias_V, targets_N, top_N, total_N, entropy_N)
        ctx.transform = transform
        ctx.set_materialize_grads(False)
        return target_logits_N - top_N - total_N.log(), entropy_N

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden_NH, weight_VH, bias_V, targets_N, top_N, total_N, entropy_N = ctx.saved_tensors
        d_log_probs = (torch.zeros_like(entropy_N) if grads[0] is None else grads[0])[:, None]
        d_hidden = torch.zeros_like(hidden_NH, dtype=torch.float32)
        d_weight = torch.empty_like(weight_VH) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias_V) if ctx.needs_input_grad[2] else None
        for chunk in ctx.chunks:
            bias = None if bias_V is None else bias_V[chunk]
            logits, slope = ctx.transform.apply(linear(hidden_NH, weight_VH[chunk], bias))
            logits -= top_N[:, None]
            # The derivative by logit i is [i is the target] - p_i for the log-prob, and -p_i (log p_i + H) for the
            # entropy.
            factor = d_log_probs
            if (d_entropy_N := grads[1]) is not None:
                factor = factor + d_entropy_N[:, None] * (logits + (entropy_N - total_N.log())[:, None])
            places, is_here = _places(targets_N, chunk.start, logits.shape[1])
            d_logits = logits.exp_().mul_(factor / -total_N[:, None]).scatter_add_(1, places, d_log_probs * is_here)
            if isinstance(slope, Tensor) or slope != 1:
                d_logits.mul_(slope)
            if d_bias is not None:
                d_bias[chunk] = d_logits.sum(0)
            d_logits = d_logits.to(hidden_NH.dtype)
            d_hidden += d_logits @ weight_VH[chunk]
            if d_weight is not None:
                torch.mm(d_logits.T, hidden_NH, out=d_weight[chunk])
        return d_hidden, d_weight, d_bias, None, None, None


def _places(targets_N: Tensor, first: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return a column of the chunk for each token, and whether that is its target's."""
    wanted = targets_N[:, None] - first
    places = wanted.clamp(0, columns - 1)
    return places, places == wanted
