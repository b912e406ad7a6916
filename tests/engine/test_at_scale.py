"""What accelerators would meet at Qwen3-8B's shape and on 16 ranks, checked without them. Each check can fail."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import random_batch, settings_of, spec_of
from meta_device import Fault, Unloaded, engine_on_meta, saved_bytes, use_sdpa_of, watched
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from engine.attention import interface as attention
from engine.devices import CPU, CUDA, XPU
from engine.devices import world as world_module
from engine.devices.world import Seat, World, describe_hardware
from engine.model.footprint import measure
from engine.model.spec import ModelSpec
from engine.sampler.native import batched, steps, tiers
from engine.sampler.native.cache import Layers
from engine.sampler.native.tables import flash_takes
from engine.sampler.tokens import Response
from engine.training import fsdp
from framework.algorithms.losses import Loss, actor_loss, critic_loss
from framework.algorithms.offline_losses import cross_entropy_loss, pair_loss
from framework.algorithms.policy_losses import POLICY_LOSSES
from framework.batch import Batch
from framework.models.sources import find_model
from framework.planning.memory import MicroBatchPlan, ModelMemory, Work
from framework.sampling import Request, SamplingParams

pytestmark = pytest.mark.long

RECORDS = {"cuda": CUDA, "xpu": XPU, "xpu without flash": XPU}
WINDOW = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 0}
both = pytest.mark.parametrize("kind", ["cuda", "xpu"])


@pytest.fixture
def engine_of(kind, monkeypatch):
    """Two layers stand for all 36, which only repeat them."""
    if kind == "cuda":
        pytest.importorskip("torch.nn.attention.varlen")
    use_sdpa_of(kind, monkeypatch)
    record = RECORDS[kind]

    def build(head="policy", micro_batch=None, **changes):
        plan = micro_batch or MicroBatchPlan(record.micro_batch_tokens)
        spec = ModelSpec(
            source=None, head=head, dtype="bf16", micro_batch=plan, training=settings_of().actor, temperature=0.7
        )
        return engine_on_meta(record, Unloaded(2, **changes), spec, monkeypatch)

    return build


def experience(prompts, samples, prompt_tokens, response_tokens, *, is_ragged=True):
    rng = random.Random(0)

    def length(limit):
        return rng.randint(limit // 8, limit) if is_ragged else limit

    texts = [[0] * 32 * is_ragged + [row + 1] * length(prompt_tokens - 32 * is_ragged) for row in range(prompts)]
    batch = Batch.of(texts, [[[sample + 1] * length(response_tokens) for sample in range(samples)] for _ in texts])
    names = ("sampler_log_probs", "old_log_probs", "ref_log_probs", "values", "advantages", "returns", "loss_weights")
    return replace(batch, **{f"{name}_T": torch.zeros(len(batch.trained_T)) for name in names})


def all_losses(output, batch):
    """Every loss on one pass, with all their options on."""
    overrides = ["algorithm.kl_loss_coef=0.1", "algorithm.entropy_coef=0.1", "algorithm.correction=sequence"]
    settings = settings_of(*overrides).algorithm
    losses = [actor_loss(settings, policy, output, batch) for policy in POLICY_LOSSES.values()]
    for name in ("sigmoid", "ipo", "bradley_terry"):
        losses.append(pair_loss(settings.model_copy(update={"loss": name}), output, batch))
    losses.append(cross_entropy_loss(output, batch))
    return Loss(sum(loss.total for loss in losses), losses[0].terms, losses[0].per_token)


@both
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_an_update_has_no_host_tensor_no_wait_and_no_fp64(engine_of, role):
    batch = experience(3, 4, 1024, 4096)
    batch = replace(batch, trained_T=torch.arange(len(batch.trained_T)) % 50 > 0, whole_groups=True)
    is_actor = role == "actor"
    engine = engine_of() if is_actor else engine_of("value", MicroBatchPlan(16384, checkpointing=True), **WINDOW)
    with watched():
        engine.update(batch, all_losses if is_actor else partial(critic_loss, settings_of().algorithm), 1e-6)
    assert len(engine._passes(batch)) > 1
    assert all(parameter.grad.is_meta for parameter in engine.network.parameters())


@both
def test_a_forward_call_waits_only_after_its_last_pass(engine_of):
    engine, waits = engine_of(micro_batch=MicroBatchPlan(4096)), []
    with watched() as watch:
        watch.may_wait = True
        engine.network.register_forward_hook(lambda *_: waits.append(watch.waits))
        engine.infer(experience(3, 2, 1024, 2048))
    assert len(waits) > 1 and set(waits) == {0} and watch.waits == len(waits)


@pytest.mark.parametrize("kind", ["xpu"])
@pytest.mark.parametrize(
    ("slip", "fault"),
    [
        (lambda values, batch: values * torch.ones(len(values)), "a host tensor"),
        (lambda values, batch: values.double(), "fp64"),
        (lambda values, batch: values / (values.max().item() + 1), "reading a number"),
        (lambda values, batch: values[batch.trained_T], "the size of the result"),
        (lambda values, batch: batch.totals(values).repeat_interleave(batch.response_lengths_S), "the size of the"),
        (lambda values, batch: values * torch.ones(1).to(values.device), "a blocking copy"),
        (lambda values, batch: values * torch.tensor([2.0], device=values.device), "the host's numbers"),
    ],
)
def test_those_checks_can_fail(engine_of, slip, fault):
    engine = engine_of()
    with pytest.raises(Fault, match=fault), watched():
        engine.update(experience(1, 1, 64, 8), lambda out, batch: Loss(slip(out[0], batch).sum(), {}, {}), 1e-6)


@pytest.mark.parametrize(("kind", "by_table"), [("cuda", True), ("cuda", False), ("xpu", False)])
def test_decoding_waits_only_to_read_its_tokens_and_copies_no_cache(kind, by_table, monkeypatch):
    if kind == "cuda":
        pytest.importorskip("torch.nn.attention.varlen")
    use_sdpa_of(kind, monkeypatch)
    attention.use_fast_attention(model := Unloaded(2).stored)
    if by_table and not flash_takes(Layers.of(model), torch.bfloat16):
        pytest.skip("this version of torch takes no block table")
    step, largest = steps._step, []

    def without_waits(*arguments):
        watch.may_wait = False
        with Allocations() as made:
            logits = step(*arguments)
        watch.may_wait = True
        largest.append(max(made.sizes))
        return logits

    monkeypatch.setattr(steps, "_step", without_waits)
    monkeypatch.setattr(tiers, "_has_fp32_results", lambda device: kind == "cuda")
    record = replace(RECORDS[kind], capture=RECORDS[kind].capture and (lambda call: call), reads_block_tables=by_table)
    params = SamplingParams(2 * record.tokens_between_syncs, 0.7, top_p=0.9, top_k=50)
    with watched() as watch, torch.no_grad():
        watch.may_wait = True
        decoding = batched.BatchedDecoding(model, Layers.of(model), record, batched.Room(1000, 32, 0), lambda *_: None)
        for key in range(32):
            decoding.add(key, Response(Request([0] * 32 + [key // 8 + 1] * 1500 * (key // 8 + 1), key, params), None))
        assert [len(decoding.advance(0)) for _ in range(2)] == [0, 32]
    assert (len(largest), watch.waits) == (params.max_new_tokens, 2 * 2)  # ids and log-probs, once in 16 tokens
    one_layers_keys = 8 * sum(1500 * row for row in range(1, 5)) * 8 * 128 * 2  # were they gathered for each sequence
    assert max(largest) < one_layers_keys / 8


class Allocations(TorchDispatchMode):
    """Notes the bytes of each result that is neither a view nor written in place."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(part.alias_info for part in function._schema.returns):
            self.sizes.append(result.nbytes)
        return result


def saved_over_planned(engine, tmp_path, samples, prompt_tokens, response_tokens, is_ragged=False):
    """For the fullest micro-batch of a rank's share."""
    engine.network.model.config.save_pretrained(tmp_path)
    footprint = measure(find_model("model", str(tmp_path), weights=False), "policy", torch.bfloat16, None, True)
    seat, choice = Seat(engine._world.device, 0, 2, 8), MicroBatchPlan(16384)
    hardware = describe_hardware(seat, settings_of("cluster.device_memory_gib=80"), 2, is_here=False)
    plan = ModelMemory(footprint, hardware, Work(8, samples, prompt_tokens, response_tokens), True)
    batch = experience(8, samples, prompt_tokens, response_tokens, is_ragged=is_ragged)
    fullest = max(map(batch.select, engine._passes(batch)), key=lambda part: int(part.sequence_lengths().sum()))
    return saved_bytes(engine, fullest) / plan._saved(plan.pass_tokens(choice))


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize(
    ("changes", "sizes"),
    [({}, (1, 1024, 16384)), ({}, (8, 1024, 1024, True)), (WINDOW, (1, 1024, 7168))],
    ids=["17k tokens", "groups", "beyond a window"],
)
def test_saved_activations_are_within_the_plan(engine_of, tmp_path, changes, sizes):
    assert 0.75 < saved_over_planned(engine_of(**changes), tmp_path, *sizes) <= 1


@pytest.mark.parametrize("kind", ["xpu without flash"])
def test_that_check_fails_if_attention_keeps_its_scores(engine_of, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "has_fused_kernel", lambda *_: True)
    assert saved_over_planned(engine_of(), tmp_path, 1, 1024, 16384) > 5


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor first turns it into local operations and collectives
        name = function.overloadpacket.__name__.replace("_", "")
        if "c10d" in function.namespace and not name.startswith(("wait", "wrap")):
            self.counts[next((kind for kind in ("allgather", "reducescatter", "allreduce") if kind in name), name)] += 1
        return function(*args, **kwargs or {})


def collectives_of_an_update(folder, monkeypatch, *, hybrid, passes):
    """Count what rank 9 of 2 nodes x 8 devices asks of its devices, in torch's fake process group."""
    monkeypatch.setattr(world_module, "HOST_BACKEND", "fake")
    monkeypatch.setattr(World, "gather", lambda world, value: [value])
    monkeypatch.setattr(fsdp, "probe", lambda *_: [])  # that group moves no data
    world = World(Seat(replace(CPU, process_group="fake"), 9, 2, 8, 8, hybrid), torch.device("cpu"), FakeStore())
    try:
        spec = spec_of(folder, budget_tokens=1, training=settings_of().actor, fast_path=False)
        engine = fsdp.FsdpEngine(world, spec.pretrained(), spec)
        with Collectives() as seen:
            batch = random_batch(0, prompts=passes, samples=1)
            engine.update(batch, lambda output, _: Loss(output[0].sum(), {}, {}), 1e-6)
        return dict(seen.counts)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("hybrid", [False, True])
def test_collectives_per_update_on_two_nodes_of_eight_devices(model, monkeypatch, hybrid):
    """The two blocks are gathered for forward and for backward, and the root once. One all-reduce is the norm's."""
    expected = {"allgather": 8 * (2 * 2 + 1), "reducescatter": 8 * 3, "allreduce": 1 + 3 * hybrid}
    assert collectives_of_an_update(model(), monkeypatch, hybrid=hybrid, passes=8) == expected


def test_that_count_shows_gradients_crossing_nodes_in_every_pass(model, monkeypatch):
    monkeypatch.setattr(FSDPModule, "set_requires_all_reduce", lambda *_: None)
    assert collectives_of_an_update(model(), monkeypatch, hybrid=True, passes=8)["allreduce"] == 1 + 3 * 8
