"""The offline recipes' losses and gradients against a plain transformers computation, and against TRL."""

import math

import offline_rows
import pytest
import tiny
import torch
import transformers
from cases import combinations
from harness import gradient_error, load, offline_run, paths_of, recipe_on, record_updates

from framework.data.examples import batch_of
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs

pytestmark = pytest.mark.long

CASES = {
    "pretrain": ["data.max_tokens=40"],
    "sft": [],
    "reward_model": [],
    "reward_model-smoothed": ["algorithm.label_smoothing=0.2"],
    "dpo": [],
    "dpo-smoothed": ["algorithm.label_smoothing=0.2", "algorithm.beta=0.3"],
    "dpo-ipo": ["algorithm.loss=ipo"],
}
RECIPES = ["pretrain", "sft", "reward_model", "dpo"]
OTHER_FAMILIES = ["llama", "qwen3", "gpt2", "bloom"]


def two_steps(pool, folder, tmp_path, case, *overrides):
    """Take two steps on all rows. The first moves the actor off the reference and a score head off zero."""
    recipe = case.partition("-")[0]
    file = offline_rows.write(tmp_path, recipe)
    common = ["actor.lr=3e-3", "actor.max_grad_norm=null", f"data.val_files={file}", *CASES[case], *overrides]
    with recipe_on(pool, offline_run(recipe, folder, file, *common)) as (offline, _, settings):
        rows = list(range(len(read_inputs(settings).train)))
        first = offline.step(1, rows)[1]
        recorded, validation = record_updates(pool, "actor"), offline.validate()[1]
        return first, offline.step(2, rows)[1] | validation, recorded()[0], settings.algorithm


def check(pool, folder, tmp_path, case, *overrides):
    first, second, (weights, gradients), algorithm = two_steps(pool, folder, tmp_path, case, *overrides)
    if algorithm.objective == "reward_model":
        model = tiny.eager(folder, transformers.AutoModelForSequenceClassification, num_labels=1)
    else:
        model = tiny.eager(folder)
    options = (algorithm.beta, algorithm.loss, algorithm.label_smoothing)
    loss = offline_rows.loss(algorithm.objective, load(model, weights, "model."), tiny.eager(folder), *options)
    loss.backward()
    assert gradient_error(model, gradients, "model.") < 2e-4
    assert second["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert second["val/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert second["train/loss"] < first["train/loss"]
    if algorithm.loss in ("sigmoid", "bradley_terry"):
        assert (first["train/loss"], first["train/accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-6)
        assert second["val/accuracy"] == pytest.approx(second["train/accuracy"])
        assert second["val/longer_accuracy"] == pytest.approx(1 / 3)
    elif algorithm.loss == "cross_entropy":
        assert second["val/perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_in_micro_batches(ranks, model, tmp_path, case):
    check(ranks, model("gemma2"), tmp_path, case, "actor.tokens_per_micro_batch=30")
    assert paths_of(ranks, "actor") == (True, "reward_model" not in case)


def check_family(pool, model, tmp_path, recipe, family):
    check(pool, model(family), tmp_path, recipe, f"actor.tokens_per_micro_batch={150 if family == 'bloom' else 2048}")
    assert paths_of(pool, "actor")[0] == (family != "bloom")


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_other_families(pool, model, tmp_path, recipe, family):
    check_family(pool, model, tmp_path, recipe, family)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "family"), combinations(RECIPES, OTHER_FAMILIES, one_in=4))
def test_other_families_on_two_ranks(two_ranks, model, tmp_path, recipe, family):
    check_family(two_ranks, model, tmp_path, recipe, family)


def test_a_score_is_read_before_an_end_token_that_is_also_the_pad_token(pool, model, tmp_path):
    check(pool, model(pad_token_id=tiny.EOS), tmp_path, "reward_model")


def test_dpos_first_loss_is_ln_2_in_bf16_too(pool, model, tmp_path):
    first = two_steps(pool, model(), tmp_path, "dpo", "model.dtype=bf16", "actor.tokens_per_micro_batch=60")[0]
    assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("recipe", ["dpo", "reward_model"])
def test_a_pairs_prompt_is_computed_once(pool, model, tmp_path, recipe):
    overrides = offline_run(recipe, model(), offline_rows.write(tmp_path, recipe), "actor.tokens_per_micro_batch=1")
    with recipe_on(pool, overrides) as (offline, _, _):
        inputs = []
        embeddings = pool.worker.models["actor"].engine.network.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].numel()))
        offline.step(1, [1])
    (prompt, chosen), (_, rejected) = offline_rows.side(1)[1], offline_rows.side(2)[1]
    tree_tokens = len(prompt) + len(chosen) + len(rejected) - len("yes it ")  # with which both answers begin
    assert inputs == [tree_tokens - 2 * (recipe == "dpo")]  # it predicts the end tokens


def test_validation_computes_a_ranked_answer_once(model, tmp_path):
    rows = [{"prompt": p, "chosen": c, "rejected": r} for p in "xy" for c, r in ("ab", "ac", "bc")]
    inputs = read_inputs(compose(offline_run("dpo", model(), tiny.write_rows(tmp_path / "a.jsonl", rows))))
    batch = batch_of([example for (example,) in inputs.train])
    distinct, tokens = batch.distinct()
    assert (len(distinct), len(distinct.prompts())) == (6, 2)
    assert torch.equal(distinct.response_ids_T[tokens], batch.response_ids_T)


def trls_loss(name, policy, rows, tmp_path, reference=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = tiny.tokenizer(pad_token="<unk>")
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}{{ eos_token }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}",
    )
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    rows = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(
        model=policy,
        **{"ref_model": reference} if reference else {},
        args=getattr(trl, f"{name}Config")(output_dir=tmp_path / "trl", **options),
        processing_class=tokenizer,
        train_dataset=rows,
        eval_dataset=rows,
    ).evaluate()["eval_loss"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["sft", "dpo", "dpo-ipo"])
def test_trl_gives_the_same_loss(pool, model, tmp_path, case):
    _, second, (weights, _), algorithm = two_steps(pool, model(), tmp_path, case)
    policy = load(tiny.eager(model()), weights, "model.")
    if case == "sft":
        theirs = trls_loss("SFT", policy, offline_rows.ROWS["sft"], tmp_path, assistant_only_loss=True)
    else:
        rows = [
            {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
            for row in offline_rows.ROWS["dpo"]
        ]
        theirs = trls_loss("DPO", policy, rows, tmp_path, tiny.eager(model()), loss_type=[algorithm.loss])
        assert abs(theirs - math.log(2)) > 0.05
    assert second["train/loss"] == pytest.approx(theirs, rel=1e-4)
