"""The manual against the product."""

import re

import offline_rows
import pytest
import tiny
from harness import ROOT, expanded_names, offline_run, tiny_run

import windlass
from framework.rewards.judge import JudgeOptions
from framework.settings.schema import PoolSettings, RewardTerm, setting_keys

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


@pytest.mark.slow
def test_the_documented_metrics_are_those_that_a_run_writes(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one", "answer": "1", "data_source": "SOURCE"}])
    overrides = [
        "recipe=ppo",
        "algorithm.correction=token",
        "algorithm.refill_rounds=1",
        "val.samples_per_prompt=2",
        "cluster.launcher=inline",
        f"data.val_files={rows}",
        f"run.dir={tmp_path}/run",
    ]
    overrides += [f"algorithm.{term}_coef=0.1" for term in ("kl_loss", "kl_reward", "entropy")]
    run = windlass.train(
        tiny_run(
            model(),
            rows,
            *overrides,
            "reward.function=gsm8k",
            "algorithm.refill_by=reward",
            f"reward.model.path={model(classifier=True, num_labels=1)}",
        )
    )
    written = tiny.read_rows(run / "metrics.jsonl")[-1]
    written = {re.sub(r"(SOURCE|^reward)/\w+/", r"\1/NAME/", name).replace("@2", "@N") for name in written}
    for recipe in ("sft", "dpo"):
        file = offline_rows.write(tmp_path, recipe)
        overrides = ["cluster.launcher=inline", f"data.val_files={file}", f"run.dir={tmp_path}/{recipe}"]
        run = windlass.train(offline_run(recipe, model(), file, *overrides))
        written |= set(tiny.read_rows(run / "metrics.jsonl")[-1])
    table = (ROOT / "docs" / "runs.md").read_text().partition("## Metrics")[2]
    assert expanded_names(table) == written


def test_every_setting_that_is_mentioned_exists():
    keys = set(setting_keys())
    groups = "|".join(key for key in keys if "." not in key)
    mentioned = {
        key for page in PAGES for key in re.findall(rf"(?<![\w/.-])(?:{groups})(?!\.md\b)(?:\.\w+)+", page.read_text())
    }
    keys |= {"model.chat_template_kwargs.enable_thinking", *setting_keys(PoolSettings, "cluster.pools.sampling.")}
    keys |= set(setting_keys(RewardTerm, "reward.functions.shape.")) | {"reward.functions.NAME.function"}
    keys |= {f"reward.kwargs.{name}" for name in JudgeOptions.model_fields}
    assert mentioned - keys == set()


def test_links_lead_somewhere():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
