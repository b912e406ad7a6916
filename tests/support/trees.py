"""Batches whose sequences begin alike in every way that they can."""

import random
from dataclasses import replace

import torch

from framework.batch import Batch


def random_tree(seed, *, prompts=5, samples=4, longest=12, vocabulary=40):
    """Make each prompt and response from any part of an earlier sequence, and often some new tokens."""
    rng = random.Random(seed)

    def new(least):
        return [rng.randrange(vocabulary) for _ in range(rng.choice([least, *rng.choices(range(1, longest + 1), k=2)]))]

    def continued(earlier):
        source = rng.choice(earlier)
        kept = source[: rng.choice([len(source), rng.randint(0, len(source))])]
        return kept + new(least=0 if kept else 1)

    sequences, texts, groups = [new(longest), new(longest)], [], []
    for _ in range(prompts):
        prompt = continued(sequences + texts)
        responses = [[], *(ids[len(prompt) :] for ids in sequences if ids[: len(prompt)] == prompt)]
        for _ in range(count := rng.randint(1, samples)):
            responses.append(continued(responses))
        texts.append(prompt)
        groups.append(responses[-count:])
        sequences += [prompt + response for response in groups[-1]]
    batch = Batch.of(texts, groups)
    return replace(batch, trained_T=torch.tensor([rng.random() < 0.8 for _ in batch.trained_T]))


def forked_episode(turns, *, prompt_tokens, turn_tokens, dropped_tokens):
    """Make a sequence per turn, which ends in `dropped_tokens(turn)` tokens that the later turns' history lacks."""
    responses = [[1] * turn_tokens * turn + [2] * dropped_tokens(turn) for turn in range(turns)]
    return Batch.of([[0] * prompt_tokens], [responses])
