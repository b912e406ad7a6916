"""Whole runs, and what they leave in the run directory."""

import json
import sys
from pathlib import Path

import learning
import pytest
import safetensors.torch
import tiny
import torch
import transformers
import yaml
from harness import run_trainer, tiny_run

import windlass
from framework.masking import MASK
from framework.settings.checks import parse_settings
from trainer.startup.compose import compose

pytestmark = pytest.mark.slow

INLINE = "cluster.launcher=inline"


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {number}"} for number in range(7)])


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_a_tiny_model_learns(model, tmp_path, recipe):
    learning.assert_has_learned(windlass.train(learning.overrides(model, tmp_path, f"recipe={recipe}", INLINE)))


def test_the_run_directory(model, rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    overrides = tiny_run(model(), rows, INLINE, f"data.val_files={rows}", "data.rows_per_step=3", "run.val_every=2")
    overrides += ["run.dump_rollouts=true", "actor.lr=1e-2"]
    run = windlass.train(overrides)
    assert run.parent == tmp_path / "outputs"
    assert parse_settings(yaml.safe_load((run / "config.yaml").read_text())) == compose(overrides)
    assert yaml.safe_load((run / "environment.yaml").read_text())["packages"]["torch"] == torch.__version__
    metrics = tiny.read_rows(run / "metrics.jsonl")
    assert [(line["step"], "val/score" in line) for line in metrics] == [(0, True), (1, False), (2, True), (3, True)]
    dumps = [tiny.read_rows(run / "rollouts" / f"step_{step}.jsonl") for step in (1, 2, 3)]
    assert len({sample["prompt"] for dump in dumps for sample in dump}) == 7
    assert [sample["group"] for sample in dumps[0]] == [0] * 4 + [1] * 4 + [2] * 4
    for line, dump in zip(metrics[1:], dumps, strict=True):
        assert line["critic/score/mean"] == pytest.approx(sum(sample["score"] for sample in dump) / len(dump))
        assert line["response_length/mean"] == pytest.approx(sum(len(s["response_ids"]) for s in dump) / len(dump))
        assert line["actor/grad_norm"] > 0 and line["timing_s/step"] > 0
    for sample in dumps[0]:
        assert tiny.tokenizer().decode(sample["prompt_ids"]) == sample["prompt"]
        assert tiny.tokenizer().decode(sample["response_ids"], skip_special_tokens=True) == sample["response"]
    shown = capsys.readouterr().out
    first, last = (tiny.read_rows(run / "validation" / f"step_{step}.jsonl") for step in (0, 3))
    gains = [new["score"] - old["score"] for old, new in zip(first, last, strict=True)]
    assert f"{sum(g > 0 for g in gains)} score higher than before, and {sum(g < 0 for g in gains)} lower" in shown
    assert "step 3/3" in shown and "before (" in shown and "after  (" in shown

    again, other_seed = windlass.train(overrides), windlass.train([*overrides, "run.seed=1"])
    assert (
        tiny.read_rows(again / "rollouts" / "step_1.jsonl")
        == dumps[0]
        != tiny.read_rows(other_seed / "rollouts" / "step_1.jsonl")
    )
    (run / "identity.json").unlink()  # which leaves another program's files
    with pytest.raises(windlass.InputError, match=r"already holds metrics\.jsonl"):
        windlass.train([*overrides, f"run.dir={run}"])
    assert tiny.read_rows(run / "metrics.jsonl") == metrics


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen3", torch.bfloat16), ("gpt2", torch.float32), ("gpt_oss", torch.bfloat16), ("llama", torch.float16)],
)
@pytest.mark.slow
def test_the_exported_model_has_the_sources_dtype_ties_and_generation_config(rows, tmp_path, family, dtype):
    source = tiny.save_model(tmp_path / "source", family, dtype=dtype)
    tiny.edit_json(source / "generation_config.json", top_k=3)
    run = windlass.train(tiny_run(source, rows, INLINE, "actor.lr=1e-2", f"run.dir={tmp_path}/run"))
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (source, run / "model"))
    assert {name: (w.shape, w.dtype) for name, w in after.items()} == {
        name: (w.shape, w.dtype) for name, w in before.items()
    }
    assert 0.005 < max((after[name] - before[name]).abs().max() for name in before) < 0.02
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert loaded.dtype == dtype
    assert (loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight) == (
        family in ("qwen3", "gpt2")
    )
    assert json.loads((run / "model" / "generation_config.json").read_text())["top_k"] == 3


def test_a_reward_function_gets_the_row_and_why_the_response_ended(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "quiz.jsonl", [{"question": "why", "answer": [1, 2], "level": 3}])
    (tmp_path / "spy.py").write_text(
        "import json\ndef f(*args):\n json.dump(args, open(__file__ + '.json', 'w'))\n return 1"
    )
    overrides = [f"reward.function={tmp_path}/spy.py:f", "rollout.max_new_tokens=1", "run.dump_rollouts=true"]
    run = windlass.train(tiny_run(model(), rows, INLINE, *overrides, f"run.dir={tmp_path}/run"))
    last = tiny.read_rows(run / "rollouts" / "step_1.jsonl")[-1]
    extra_info = {"level": 3, "prompt": "why", "finish_reason": last["finish_reason"], "response_tokens": 1}
    extra_info |= {"step": 1, "total_steps": 1}
    assert json.loads((tmp_path / "spy.py.json").read_text()) == ["quiz", last["response"], [1, 2], extra_info]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recipe=quickstart", "actor.lrr=1"], "Did you mean actor.lr?"),
        (["recipe=nope"], "quickstart"),
        ([], "model.path"),
    ],
)
def test_wrong_settings_exit_with_2_before_torch_is_imported(tmp_path, arguments, message):
    result = run_trainer(*arguments, cwd=tmp_path, command=[sys.executable, "-X", "importtime", "-m", "trainer"])
    assert result.returncode == 2
    assert message in result.stderr and "Error executing job" not in result.stderr
    assert "Traceback" not in result.stderr and " torch\n" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_hydras_flags(tmp_path):
    assert "samples_per_prompt" in run_trainer("--help", cwd=tmp_path).stdout
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text("# @package _global_\ndefaults: [ppo]\nactor: {lr: 0.5}")
    more = ["run.seed=4", "reward.kwargs={token:Zq9,n:1}"]
    result = run_trainer("recipe=mine", "--config-dir", tmp_path, *more[:1], "--cfg", "all", *more[1:], cwd=tmp_path)
    tree = yaml.safe_load(result.stdout)
    assert tree["reward"]["kwargs"] == {"token": MASK, "n": 1} and "Zq9" not in result.stdout + result.stderr
    assert (tree["algorithm"]["advantage"], tree["actor"]["lr"], tree["run"]["seed"]) == ("gae", 0.5, 4)


@pytest.mark.slow
def test_each_job_of_an_inline_sweep_gets_a_directory_and_ray_is_not_imported(model, rows, tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    script = "from trainer.cli import main; main()"
    more = ["run.seed=1,2", "run.dir=sweep", "hydra.output_subdir=.hydra", "model.chat_template_kwargs.api_key=Zq9"]
    result = run_trainer(
        "-m", *tiny_run(model(), rows, INLINE, *more), cwd=tmp_path, command=[sys.executable, "-c", script]
    )
    assert result.returncode == 0, result.stderr
    seeds = {
        folder.parent.name: yaml.safe_load((folder.parent / "config.yaml").read_text())["run"]["seed"]
        for folder in tmp_path.glob("sweep/*/model")
    }
    assert seeds == {"run.seed-1": 1, "run.seed-2": 2}
    of_hydra = list(tmp_path.glob("outputs/**/*.yaml"))
    assert len(of_hydra) == 4 and all(MASK in (text := f.read_text()) and "Zq9" not in text for f in of_hydra)


def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path):
    (tmp_path / "engine.py").touch()
    result = run_trainer(cwd=tmp_path, command=[sys.executable, "-c", "import windlass"])
    assert f"{Path(tmp_path, 'engine.py')} hides" in result.stderr


@pytest.mark.parametrize("source_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_export_to_a_coarser_dtype_keeps_a_small_update(rows, tmp_path, source_dtype):
    source = tiny.save_model(tmp_path / "source", dtype=source_dtype, hidden_size=128, intermediate_size=512)

    def exported(name, *overrides):
        run = windlass.train(tiny_run(source, rows, INLINE, "actor.lr=2e-5", f"run.dir={tmp_path / name}", *overrides))
        return torch.nn.utils.parameters_to_vector(tiny.eager(run / "model").parameters()).detach()

    start = torch.nn.utils.parameters_to_vector(tiny.eager(source).parameters()).detach()
    exact = exported("exact", "model.export_dtype=fp32")

    def share_kept(weights):
        return ((weights - start) @ (exact - start) / (exact - start).square().sum()).item()

    assert share_kept(exact.to(source_dtype)) < 0.5
    assert share_kept(exported("rounded")) == pytest.approx(1, abs=0.05)
    if source_dtype == torch.bfloat16:  # computed in that dtype, the export is the very model that was validated
        exact_bf16 = exported("exact_bf16", "model.dtype=bf16", "model.export_dtype=fp32")
        assert torch.equal(exported("bf16", "model.dtype=bf16"), exact_bf16.bfloat16().float())
