"""The one value that travels between the driver and the workers.

Suffixes give shapes: P prompts, S sequences, T response tokens, V vocabulary, H hidden units.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor


def starts(lengths: Tensor) -> Tensor:
    """Where each of a run of consecutive stretches begins."""
    return lengths.cumsum(0) - lengths


def ranges(firsts: Tensor, lengths: Tensor) -> Tensor:
    """The concatenation of `arange(first, first + length)` for each pair."""
    return torch.arange(int(lengths.sum())) + (firsts - starts(lengths)).repeat_interleave(lengths)


def given(column: Tensor | None) -> Tensor:
    """A column that an earlier phase of the step has to have filled."""
    if column is None:
        raise ValueError("this column of the batch has not been computed")
    return column


@dataclass(frozen=True)
class Batch:
    """Prompts and their responses, flat and unpadded. Each prompt is stored once, and each has a response."""

    prompt_ids: Tensor
    prompt_lengths_P: Tensor
    prompt_of_S: Tensor
    response_lengths_S: Tensor
    response_ids_T: Tensor
    trained_T: Tensor
    sampler_log_probs_T: Tensor | None = None
    old_log_probs_T: Tensor | None = None
    ref_log_probs_T: Tensor | None = None
    values_T: Tensor | None = None
    greedy_scores_T: Tensor | None = None
    advantages_T: Tensor | None = None
    returns_T: Tensor | None = None
    loss_weights_T: Tensor | None = None
    whole_groups: bool = False  # a loss needs all of a prompt's sequences in one micro-batch

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], groups: Sequence[Sequence[Sequence[int]]]) -> Self:
        """A batch in which `groups[i]` holds the responses to `prompts[i]`, with every response token trained."""
        responses = list(chain.from_iterable(groups))
        response_ids = _longs(list(chain.from_iterable(responses)))
        return cls(
            prompt_ids=_longs(list(chain.from_iterable(prompts))),
            prompt_lengths_P=_longs([len(prompt) for prompt in prompts]),
            prompt_of_S=_longs([index for index, group in enumerate(groups) for _ in group]),
            response_lengths_S=_longs([len(response) for response in responses]),
            response_ids_T=response_ids,
            trained_T=torch.ones_like(response_ids, dtype=torch.bool),
        )

    def __len__(self) -> int:
        return len(self.prompt_of_S)

    def prompts(self) -> tuple[Tensor, ...]:
        return self.prompt_ids.split(self.prompt_lengths_P.tolist())

    def responses(self) -> tuple[Tensor, ...]:
        return self.response_ids_T.split(self.response_lengths_S.tolist())

    def groups(self) -> list[list[int]]:
        """For each prompt, the indices of its sequences."""
        groups: list[list[int]] = [[] for _ in range(len(self.prompt_lengths_P))]
        for sequence, prompt in enumerate(self.prompt_of_S.tolist()):
            groups[prompt].append(sequence)
        return groups

    def spread(self, values_S: Tensor) -> Tensor:
        """Each sequence's value on each of its tokens."""
        return values_S.repeat_interleave(self.response_lengths_S)

    def totals(self, values_T: Tensor) -> Tensor:
        """Each sequence's sum over its tokens."""
        return values_T.new_zeros(len(self)).index_add(
            0, self.spread(torch.arange(len(self), device=values_T.device)), values_T
        )

    def tokens_of(self, sequences: Sequence[int] | Tensor) -> Tensor:
        """The indices of these sequences' tokens in a per-token column."""
        index = _longs(sequences)
        return ranges(starts(self.response_lengths_S)[index], self.response_lengths_S[index])

    def select(self, sequences: Sequence[int] | Tensor) -> "Batch":
        """These sequences in this order, with the prompts that they need."""
        index = _longs(sequences)
        tokens = self.tokens_of(index)
        prompts, prompt_of = self.prompt_of_S[index].unique(return_inverse=True)
        prompt_lengths = self.prompt_lengths_P[prompts]
        return Batch(
            prompt_ids=self.prompt_ids[ranges(starts(self.prompt_lengths_P)[prompts], prompt_lengths)],
            prompt_lengths_P=prompt_lengths,
            prompt_of_S=prompt_of,
            response_lengths_S=self.response_lengths_S[index],
            whole_groups=self.whole_groups,
            **{name: column[tokens] for name, column in self._tensors().items() if name.endswith("_T")},
        )

    def distinct(self) -> tuple["Batch", Tensor]:
        """Equal prompts and equal sequences once each, and for each of this batch's tokens its index in that one."""

        def firsts(keys: list[Any]) -> list[int]:
            seen: dict[Any, int] = {}
            return [seen.setdefault(key, index) for index, key in enumerate(keys)]

        prompt_of_S = _longs(firsts([tuple(ids.tolist()) for ids in self.prompts()]))[self.prompt_of_S]
        marked = (2 * self.response_ids_T + self.trained_T).split(self.response_lengths_S.tolist())
        keys = [(prompt, *ids.tolist()) for prompt, ids in zip(prompt_of_S.tolist(), marked, strict=True)]
        kept, places = _longs(firsts(keys)).unique(return_inverse=True)
        distinct = replace(self, prompt_of_S=prompt_of_S, whole_groups=False).select(kept)
        return distinct, distinct.tokens_of(places)

    def to(self, device: torch.device) -> "Batch":
        return replace(self, **{name: tensor.to(device) for name, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if isinstance(value := getattr(self, field.name), Tensor)}


def _longs(values: Sequence[int] | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long)
