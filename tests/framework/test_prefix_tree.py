"""Seeded property tests of the prefix tree, against sets of prefixes."""

import math
import random

import numpy as np
import pytest
import torch
from harness import pairs_of
from trees import forked_episode, random_tree

from engine.model.layout import packed_layout
from framework.batch import Batch
from framework.prefix_tree import SHORTEST_SHARED_PREFIX, Node, PrefixTree


def cases():
    for seed in range(200):
        batch = random_tree(seed, longest=200 if seed % 20 == 0 else 12, vocabulary=(2, 40)[seed % 2])
        yield batch, [tuple(prompt + response[:-1]) for prompt, response in pairs_of(batch)]


def common_tokens(one, other):
    return sum(one[: n + 1] == other[: n + 1] for n in range(min(len(one), len(other))))


def test_a_small_tree():
    prompt = [0] * 8
    batch = Batch.of([prompt, [*prompt, 1, 2], [5]], [[[1, 3, 9], [1, 2, 9]], [[4, 9], [7]], [[9]]])
    assert PrefixTree.of(batch).nodes == [
        Node(parent=None, start=0, stop=9, sequence=2, ending=()),
        Node(parent=0, start=9, stop=10, sequence=2, ending=(3, 1)),
        Node(parent=1, start=10, stop=11, sequence=2, ending=(2,)),
        Node(parent=0, start=9, stop=10, sequence=0, ending=(0,)),
        Node(parent=None, start=0, stop=1, sequence=4, ending=(4,)),
    ]
    assert PrefixTree.of(Batch.of([], [])).nodes == []


def test_every_sequence_is_spelled_by_its_path():
    for batch, inputs in cases():
        paths, spelled = [], []
        for node in PrefixTree.of(batch).nodes:
            above = () if node.parent is None else paths[node.parent]
            assert len(above) == node.start < node.stop
            paths.append(above + inputs[node.sequence][node.start : node.stop])
            spelled += [(sequence, paths[-1]) for sequence in node.ending]
        assert sorted(spelled) == list(enumerate(inputs))


def test_every_distinct_prefix_is_there_once_unless_it_is_too_short_to_share():
    least = SHORTEST_SHARED_PREFIX
    for batch, inputs in cases():
        tree = PrefixTree.of(batch)
        roots = [ids[:least] if len(ids) >= least else sequence for sequence, ids in enumerate(inputs)]
        prefixes = {(root, ids[: n + 1]) for root, ids in zip(roots, inputs, strict=True) for n in range(len(ids))}
        assert tree.tokens == sum(node.stop - node.start for node in tree.nodes) == len(prefixes)


def test_what_any_two_sequences_share_is_known_without_their_tokens():
    for seed, (batch, inputs) in enumerate(cases()):
        tree, rng = PrefixTree.of(batch), random.Random(seed)
        places = np.array(rng.sample(range(len(batch)), rng.randint(0, len(batch))), dtype=int)
        chosen = [inputs[sequence] for sequence in tree.order[places]]
        common = [common_tokens(*pair) for pair in zip([(), *chosen], chosen, strict=False)]
        assert tree.shared_along(places).tolist() == [n * (n >= SHORTEST_SHARED_PREFIX) for n in common]


def test_the_head_has_a_row_for_each_distinct_prediction():
    batch = Batch.of([[0] * 8], [[[1, 2, 3], [1, 2, 3], [1, 4], [1, 2]]])
    layout = packed_layout(batch, torch.device("cpu"))
    assert layout.inputs["input_ids"].tolist() == [[0] * 8 + [1, 2]]
    assert (layout.positions_N.tolist(), layout.targets_N.tolist()) == ([7, 8, 8, 9], [1, 2, 4, 3])
    assert torch.equal(layout.per_token(layout.targets_N), batch.response_ids_T)


@pytest.mark.parametrize("dropped_tokens", [lambda turn: 5, lambda turn: 600 - 12 * turn], ids=["equal", "shrinking"])
def test_a_deep_tree_has_a_segment_per_leaf_and_few_runs_in_each_context(dropped_tokens):
    batch = forked_episode(50, prompt_tokens=20, turn_tokens=10, dropped_tokens=dropped_tokens)
    segments = packed_layout(batch, torch.device("cpu")).inputs["windlass_attender"].segments
    assert len(segments) == 50 and max(len(segment.context) for segment in segments) == 1


def test_no_context_has_more_runs_than_the_logarithm_of_the_sequences():
    for batch, _ in cases():
        segments = packed_layout(batch, torch.device("cpu")).inputs["windlass_attender"].segments
        assert len(segments) <= len(batch)
        assert max(len(segment.context) for segment in segments) <= math.log2(len(batch))
