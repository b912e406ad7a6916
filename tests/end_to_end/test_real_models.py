"""The presets' models from the Hub. scripts/test.sh downloads them."""

from dataclasses import replace

import plain
import pytest
import tiny
import transformers
from harness import assert_near, ids_in, log_probs_in, paths_of, recipe_on, sampler_is_batched

from framework.errors import InputError
from framework.models.sources import find_model

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "file", ["gsm8k/train.jsonl", pytest.param("formats/verl_math500.parquet", marks=pytest.mark.thorough)]
)
def test_grpo_on_a_real_file_takes_the_fast_path(pool, public_data, tmp_path, file):
    (tmp_path / "length.py").write_text("def score(solution_str, **_): return len(solution_str)")
    reward = "gsm8k" if "gsm8k" in file else f"{tmp_path}/length.py:score"
    overrides = [f"model.path={SMOL}", f"data.train_files={public_data / file}", f"reward.function={reward}"]
    overrides += ["rollout.samples_per_prompt=3", "rollout.max_new_tokens=12", "algorithm.kl_loss_coef=0.001"]
    with recipe_on(pool, overrides) as (recipe, _, _):
        samples, metrics, _ = recipe.step(1, [0, 1])
    assert paths_of(pool, "actor") == paths_of(pool, "reference") == (True, True)
    assert sampler_is_batched(pool)
    assert samples[0].prompt.text.endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert metrics["training/rollout_log_probs_diff_mean"] < 0.05


def test_the_quickstarts_log_probs_are_transformers_own(pool):
    with recipe_on(pool, ["recipe=quickstart", "model.dtype=fp32"]) as (recipe, _, _):
        samples, metrics, _ = recipe.step(1, [0])
    expected = plain.log_probs(tiny.eager(SMOL), [(sample.prompt.ids, ids_in(sample)) for sample in samples])
    assert_near([log_prob for sample in samples for log_prob in log_probs_in(sample)], expected, 1e-3)
    assert metrics["training/rollout_log_probs_diff_mean"] < 1e-4


def test_the_sentiment_preset_scores_the_probability_of_positive(pool):
    with recipe_on(pool, ["recipe=sentiment", "model.dtype=fp32"]) as (recipe, roles, settings):
        samples, metrics, _ = recipe.step(1, [0, 1, 2, 3])
    assert all([roles.actor, roles.critic, roles.reference, roles.reward])
    judge = transformers.pipeline("text-classification", settings.reward.model.path, top_k=None, device="cpu")
    verdicts = judge([sample.prompt.text + sample.text for sample in samples])
    expected = [entry["score"] for verdict in verdicts for entry in verdict if entry["label"] == "POSITIVE"]
    assert_near([sample.score for sample in samples], expected)
    assert metrics["critic/grad_norm"] > 0


def test_a_node_with_its_hub_cache_elsewhere_finds_the_drivers_revision(tmp_path):
    source = find_model("model.path", SMOL)
    assert replace(source, folder=tmp_path / "the driver's cache").on_this_node() == source
    with pytest.raises(InputError, match=r"HF_HOME.*prepare"):
        replace(source, folder=tmp_path / "the driver's cache", revision="0" * 40).on_this_node()
