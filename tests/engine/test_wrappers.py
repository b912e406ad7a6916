"""Multimodal models, whose text model is trained, and whose export has all that the source had."""

import json

import offline_rows
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from harness import (
    Group,
    assert_near,
    generate,
    offline_run,
    pairs_of,
    paths_of,
    random_batch,
    role_on,
    sampler_on,
    settings_of,
)

import windlass
from engine.model.export import Destination
from engine.model.footprint import measure
from engine.model.shape import shape_of
from framework.algorithms.losses import Loss
from framework.errors import InputError
from framework.models.adapters import find_adapter
from framework.models.sources import find_model, find_policy
from framework.planning.memory import MicroBatchPlan
from framework.sampling import SamplingParams
from trainer.commands.export import export_checkpoint

pytestmark = pytest.mark.long

WRAPPER = transformers.AutoModelForImageTextToText
TEXT = tiny.CONFIGS["qwen2"]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
# Gemma 4's global layers have other heads than its local ones, and its last layers reuse earlier ones' keys.
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
GEMMA4 |= {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2}
GEMMA4 |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4, "pad_token_id": 2}
FAMILIES = {
    "qwen3_5": (
        TEXT | LINEAR | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": SECTIONS},
        QWEN_TOWER,
    ),
    "mistral3": (TEXT, TOWER | {"head_dim": 8}),
    "gemma4": (TEXT | GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "gemma3": (TEXT, TOWER),
    "qwen3_vl": (TEXT | {"rope_parameters": SECTIONS}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "llama4": (
        tiny.CONFIGS["llama4_text"],
        TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}
SIDE_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "LICENSE")


def save_wrapper(folder, family):
    torch.manual_seed(0)
    text, tower = json.loads(json.dumps(FAMILIES[family]))
    WRAPPER.from_config(
        transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    unread = {f"mtp.{name}.weight": torch.randn(4, 4) for name in ("fc", "norm")}  # transformers has no place for them
    safetensors.torch.save_file(tensors_in(folder) | unread, folder / "model.safetensors", {"format": "pt"})
    for name in SIDE_FILES:
        (folder / name).write_text(json.dumps({"name": name}))
    return folder


def tensors_in(folder, name="model.safetensors"):
    return safetensors.torch.load((folder / name).read_bytes())


def log_probs(model, batch):
    found = []
    for prompt, response in pairs_of(batch):
        logits = model(input_ids=torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        found.append(logits.log_softmax(-1)[range(len(response)), response])
    return torch.cat(found)


def likelihood(output, _):
    return Loss(-output[0].sum(), {}, {})


def adapter_of(*overrides):
    return find_adapter(settings_of(*overrides).model.lora, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rank"),
    [("qwen3_5", 0), ("qwen3_5", 2), ("mistral3", 2)]
    + [
        pytest.param(*case, marks=pytest.mark.thorough)
        for case in [("mistral3", 0), ("gemma4", 0), ("gemma4", 2), ("gemma3", 2), ("qwen3_vl", 2), ("llama4", 2)]
    ],
)
def test_an_export_has_the_sources_class_tensors_and_side_files(pool, tmp_path, family, rank):
    source, merged, alone = save_wrapper(tmp_path / "source", family), tmp_path / "model", tmp_path / "adapter"
    batch = random_batch(0, prompts=2, samples=2)
    actor = role_on(pool, source, training=settings_of().actor, adapter=adapter_of(f"model.lora.rank={rank}"))
    start = actor.infer(batch)
    assert_near(start, log_probs(tiny.eager(source, WRAPPER), batch))
    actor.update(batch, likelihood, 1e-2)
    trained = actor.infer(batch)
    assert trained.mean() > start.mean() + 0.05

    sampler = sampler_on(pool, source)
    sampler.load_weights(actor)
    ((sample,),) = generate(sampler, [Group([0, 5, 6], [0])], SamplingParams(12))
    assert_near(sample.log_probs, actor.infer(type(batch).of([[0, 5, 6]], [[sample.ids]])), 1e-3)

    actor.export(Destination(merged, alone))
    before, after = tensors_in(source), tensors_in(merged)
    assert after.keys() == before.keys()
    untrained = [name for name in before if any(part in name for part in ("visual", "vision", "mtp"))]
    assert len(untrained) > 5 and all(after[name].equal(before[name]) for name in untrained)
    assert (
        find_model("", str(source)).config().architectures
        == transformers.AutoConfig.from_pretrained(merged).architectures
    )
    assert all((merged / name).read_text() == (source / name).read_text() for name in SIDE_FILES)
    assert_near(log_probs(tiny.eager(merged, WRAPPER), batch), trained, 1e-3)
    if rank:
        adapted = peft.PeftModel.from_pretrained(tiny.eager(source, WRAPPER), alone)
        assert_near(log_probs(adapted, batch), trained, 1e-3)
        names = tensors_in(alone, "adapter_model.safetensors").keys()
        assert names == peft.get_peft_model_state_dict(adapted).keys() and all("language_model" in n for n in names)
        assert_near(role_on(pool, source, adapter=adapter_of(f"model.lora.path={alone}")).infer(batch), trained)


@pytest.mark.slow
def test_the_export_command_gives_what_the_run_wrote_with_the_processors_template(tmp_path):
    source, run = save_wrapper(tmp_path / "source", "qwen3_5"), tmp_path / "run"
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    more = ["model.lora.rank=2", "run.steps=1", "cluster.launcher=inline", "cluster.device=cpu", f"run.dir={run}"]
    windlass.train(offline_run("sft", source, offline_rows.write(tmp_path, "sft"), *more))
    export_checkpoint([str(run), str(tmp_path / "again")])
    for name in ("model/model.safetensors", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (run / name).read_bytes()
    assert (run / "model/chat_template.json").read_text() == (source / "chat_template.json").read_text()


@pytest.mark.parametrize("head", ["value", "score"])
def test_a_wrapper_without_a_causal_class_takes_other_heads(pool, tmp_path, head):
    role = role_on(pool, save_wrapper(tmp_path, "mistral3"), head, training=settings_of().actor)
    role.update(batch := random_batch(0), likelihood, 1e-2)
    assert role.infer(batch).mean() > 0.01


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "mistral3"])
def test_the_size_of_an_export_counts_the_towers_once(tmp_path, family):
    footprint = measure(find_model("", str(save_wrapper(tmp_path, family))), "policy", torch.bfloat16, None, True)
    assert footprint.parameters + footprint.only_exported == tiny.eager(tmp_path, WRAPPER).num_parameters()


def test_gemma_4s_gradient_is_the_plain_one_on_the_fast_path(pool, tmp_path):
    source, batch = save_wrapper(tmp_path, "gemma4"), random_batch(1)
    actor = role_on(pool, source, training=settings_of().actor, micro_batch=MicroBatchPlan(2048, checkpointing=True))
    model = tiny.eager(source, WRAPPER)
    (-log_probs(model, batch).sum()).backward()
    expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert actor.update(batch, likelihood, 0.0).grad_norm == pytest.approx(expected.item(), rel=1e-3)
    assert paths_of(pool, "actor") == (True, True)


def test_gemma_4s_layers_are_counted_each_with_its_own_heads(pool, tmp_path):
    source = save_wrapper(tmp_path, "gemma4")
    footprint = measure(find_model("model.path", str(source)), "policy", torch.float32, None, True)
    assert footprint.cached_bytes_per_token == 2 * (2 * 8 + 1 * 16) * 2 * 4 and not footprint.is_guess
    assert shape_of(tiny.eager(source, WRAPPER)).per_pair == 2 * 4 * (8 + 16) * 2
    assert role_on(pool, source, dtype="bf16").infer(random_batch(0)).isfinite().all()


def test_a_model_that_is_no_decoder_is_refused_on_the_driver(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"is a t5 model.*decoder-only"):
        find_policy(settings_of(f"model.path={tmp_path}").model, weights=False)
