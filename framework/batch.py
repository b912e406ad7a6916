"""The batch that travels between the driver and the workers.

Suffixes give shapes: P prompts, S sequences, E episodes, T response tokens, V vocabulary, H hidden units. The driver's
batch may have 10^8 tokens, so host operations use NumPy where torch would build an index per token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

Ids = Sequence[int] | np.ndarray


def starts(lengths: Tensor) -> Tensor:
    """Return the offset of each of several consecutive segments with these lengths."""
    return lengths.cumsum(0) - lengths


def ranges(firsts: Tensor, lengths: Tensor) -> Tensor:
    """Concatenate `arange(first, first + length)` for each pair of `firsts` and `lengths`."""
    return torch.arange(int(lengths.sum())) + (firsts - starts(lengths)).repeat_interleave(lengths)


def joined(parts: Sequence[Any], dtype: type) -> Tensor:
    return torch.from_numpy(np.concatenate([*parts, []], dtype=dtype, casting="unsafe"))


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device without blocking. A blocking copy would wait for all work queued there."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _is_plain(values: Tensor) -> bool:
    return values.is_cpu and values.ndim == 1 and not values.requires_grad and values.dtype != torch.bfloat16


def given(column: Tensor | None) -> Tensor:
    """Return an optional column, or raise an error if no earlier phase of the step has filled it."""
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
    # Without these two, each sequence is an episode and each prompt a group. An episode's sequences are adjacent.
    episode_of_S: Tensor | None = None
    group_of_S: Tensor | None = None
    whole_groups: bool = False  # whether the loss needs all of a prompt's sequences in one micro-batch

    @classmethod
    def of(cls, prompts: Sequence[Ids], groups: Sequence[Sequence[Ids]]) -> Self:
        """Build a batch in which `groups[i]` holds the responses to `prompts[i]`. All their tokens are trained."""
        responses = list(chain.from_iterable(groups))
        response_ids = joined(responses, np.int64)
        return cls(
            prompt_ids=joined(prompts, np.int64),
            prompt_lengths_P=_longs([len(prompt) for prompt in prompts]),
            prompt_of_S=_longs([index for index, group in enumerate(groups) for _ in group]),
            response_lengths_S=_longs([len(response) for response in responses]),
            response_ids_T=response_ids,
            trained_T=torch.from_numpy(np.ones(len(response_ids), bool)),
        )

    def __len__(self) -> int:
        return len(self.prompt_of_S)

    def prompts(self) -> tuple[Tensor, ...]:
        return self.prompt_ids.split(self.prompt_lengths_P.tolist())

    def responses(self) -> tuple[Tensor, ...]:
        return self.response_ids_T.split(self.response_lengths_S.tolist())

    def sequence_lengths(self) -> Tensor:
        """Return the length of each sequence, counting both prompt and response."""
        return self.prompt_lengths_P[self.prompt_of_S] + self.response_lengths_S

    def groups(self) -> list[list[int]]:
        """Return the indices of each prompt's sequences."""
        groups: list[list[int]] = [[] for _ in range(len(self.prompt_lengths_P))]
        for sequence, prompt in enumerate(self.prompt_of_S.tolist()):
            groups[prompt].append(sequence)
        return groups

    def by_episode(self) -> "Batch":
        """Return a view for advantages and loss weights, with a sequence per episode and an empty prompt per group.

        The view shares this batch's per-token columns.
        """
        if self.episode_of_S is None:
            return self
        episode_of_S, counts_E = self.episode_of_S.unique_consecutive(return_inverse=True, return_counts=True)[1:]
        groups, group_of_E = given(self.group_of_S)[starts(counts_E)].unique(return_inverse=True)
        return replace(
            self,
            prompt_ids=self.prompt_ids[:0],
            prompt_lengths_P=torch.zeros_like(groups),
            prompt_of_S=group_of_E,
            response_lengths_S=torch.zeros_like(counts_E).index_add(0, episode_of_S, self.response_lengths_S),
            episode_of_S=None,
            group_of_S=None,
        )

    def sequences_by_group(self) -> list[list[int]]:
        """Return the indices of each group's sequences. In a forked episode they may have different prompts."""
        groups: dict[int, list[int]] = {}
        for sequence, group in enumerate((self.prompt_of_S if self.group_of_S is None else self.group_of_S).tolist()):
            groups.setdefault(group, []).append(sequence)
        return list(groups.values())

    def spread(self, values_S: Tensor) -> Tensor:
        """Repeat each sequence's value for each of its response tokens."""
        if _is_plain(values_S):
            return torch.from_numpy(values_S.numpy().repeat(self.response_lengths_S.numpy()))
        # Without the size, torch would wait for the device to add up the lengths.
        return values_S.repeat_interleave(self.response_lengths_S, output_size=len(self.response_ids_T))

    def totals(self, values_T: Tensor) -> Tensor:
        """Sum a per-token column over each sequence. For a boolean column, count the true entries."""
        dtype = torch.long if values_T.dtype == torch.bool else values_T.dtype
        if _is_plain(values_T):
            sums = [part.sum() for part in np.split(values_T.numpy(), self.response_lengths_S.cumsum(0).numpy())[:-1]]
            return torch.from_numpy(np.array(sums)).to(dtype)
        sequence_T = self.spread(torch.arange(len(self), device=values_T.device))
        return values_T.new_zeros(len(self), dtype=dtype).index_add(0, sequence_T, values_T.to(dtype))

    def trained_only(self, values_T: Tensor) -> Tensor:
        return values_T if self.trained_T.all() else values_T[self.trained_T]

    def spans_of(self, sequences: Sequence[int] | Tensor) -> list[slice]:
        """Return the slice that each of these sequences takes in a per-token column."""
        index = _longs(sequences)
        firsts = starts(self.response_lengths_S)[index]
        return list(map(slice, firsts.tolist(), (firsts + self.response_lengths_S[index]).tolist()))

    def tokens_of(self, sequences: Sequence[int] | Tensor) -> Tensor:
        """Return the indices of these sequences' tokens in a per-token column."""
        index = _longs(sequences)
        return ranges(starts(self.response_lengths_S)[index], self.response_lengths_S[index])

    def select(self, sequences: Sequence[int] | Tensor) -> "Batch":
        """Return a batch of these sequences, in this order, with only the prompts that they need."""
        index = _longs(sequences)
        is_all = torch.equal(index, torch.arange(len(self))) and len(self.prompt_of_S.unique()) == len(
            self.prompt_lengths_P
        )
        if is_all:
            return self
        spans = [slice(0), *self.spans_of(index)]
        columns = {name: column.numpy() for name, column in self._tensors().items() if name.endswith("_T")}
        prompts, prompt_of = self.prompt_of_S[index].unique(return_inverse=True)
        prompt_lengths = self.prompt_lengths_P[prompts]
        return Batch(
            prompt_ids=self.prompt_ids[ranges(starts(self.prompt_lengths_P)[prompts], prompt_lengths)],
            prompt_lengths_P=prompt_lengths,
            prompt_of_S=prompt_of,
            response_lengths_S=self.response_lengths_S[index],
            episode_of_S=None if self.episode_of_S is None else self.episode_of_S[index],
            group_of_S=None if self.group_of_S is None else self.group_of_S[index],
            whole_groups=self.whole_groups,
            **{name: torch.from_numpy(np.concatenate([column[s] for s in spans])) for name, column in columns.items()},
        )

    def without_columns(self) -> "Batch":
        """Return the batch without its optional columns, since a forward pass reads only the tokens."""
        empty: dict[str, Any] = {field.name: None for field in fields(self) if field.default is None}
        return replace(self, **empty)

    def distinct(self) -> tuple["Batch", Tensor]:
        """Return a batch without duplicate prompts or sequences, and the index in it of each of this batch's tokens."""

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
        moved: dict[str, Any] = {name: sent_to(tensor, device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def _tensors(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if isinstance(value := getattr(self, field.name), Tensor)}


def _longs(values: Sequence[int] | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long)
