"""Decoding with the model's own `generate` and cache, for a model that the fast path declines."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from engine.sampler.tokens import Response, choose
from framework.sampling import GroupRequest, SamplingParams


def decode_plainly(model: Any, request: GroupRequest, responses: list[Response], params: SamplingParams) -> None:
    """One prompt's samples together, so nothing is padded. Tokens are chosen just as on the fast path."""
    seeds = torch.tensor(request.seeds, device=model.device)
    prompts = torch.tensor([request.prompt_ids] * len(seeds), device=model.device)

    def force_our_choice(ids: Tensor, logits: Tensor) -> Tensor:
        tokens, log_probs = choose(logits, seeds, torch.full_like(seeds, ids.shape[1] - prompts.shape[1]), params)
        for response, token, log_prob in zip(responses, tokens.tolist(), log_probs.tolist(), strict=True):
            response.extend([token], [log_prob])
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def all_finished(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
        return torch.full_like(seeds, all(response.completion for response in responses), dtype=torch.bool)

    # Replaced, not overridden: `generate` fills whatever is unset from the model's own generation config.
    model.generation_config = GenerationConfig(max_new_tokens=params.max_new_tokens, do_sample=False, use_cache=True)
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=[force_our_choice],
        stopping_criteria=[all_finished],
    )
