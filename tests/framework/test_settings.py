"""Settings, and the public surface."""

import re
import runpy

import pytest
from harness import ROOT, settings_of

import windlass
from framework.errors import InputError
from framework.roles import ROLES, roles_of
from framework.settings.hints import TRL_NAMES
from framework.settings.reference import entries
from framework.settings.schema import is_setting, setting_keys
from trainer.monitor.display import Display
from trainer.startup.compose import compose


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("actor.lrr=1", r"actor\.lrr is not a setting\. Did you mean actor\.lr\?"),
        ("+actor.lrr=1", r"Did you mean actor\.lr\?"),
        ("lr=1", r"actor\.lr or critic\.lr"),
        ("learning_rate=1e-5", r"Did you mean actor\.lr\?"),
        ("rollout.num_generations=4", r"Did you mean rollout\.samples_per_prompt\?"),
        ("model.lora.r=8", r"Did you mean model\.lora\.rank\?"),
        ("beta=0.1", r"algorithm\.kl_loss_coef.*in DPO algorithm\.beta"),
        ("model=Qwen/Qwen3-8B", r"model is a group of settings, such as model\.path"),
        ("cluster.optimize_cuda_cache=often", "valid boolean"),
        ("+extra=1", "extra is not a setting"),
        ("recipe=gpro", "Did you mean grpo"),
        ("actor.lr=fast", r"actor\.lr='fast'"),
        ("actor.lr=nan", r"actor\.lr=nan"),
        ("data.rows_per_step=true", r"data\.rows_per_step=True"),
        ("rollout.top_p=1.5", r"rollout\.top_p=1\.5"),
        ("rollout.temperature=0", r"rollout\.temperature=0"),
        ("algorithm.advantage=best", "remax, gae or file.py:name"),
        ("rollout.samples_per_prompt=1", "at least 2"),
        ("run.val_every=5", r"data\.val_files"),
        ("algorithm.kl_target=0.1", "kl_reward_coef"),
        ("data.system_prompt=Be (very) brief!", "quotes"),
        ("run.dir=2026_12_25", "two pairs of quotes"),
        ("reward.timeout_s=1e12", "less than"),
        ("train", "not key=value"),
        ("recipe=sft", r"reward\.function is for the online recipes"),
        ("algorithm.loss=ipo", "this recipe takes ppo"),
        ("algorithm.label_smoothing=0.1", "does not apply"),
        ("data.val_share=1", "less than 1"),
        ("model.lora.alpha=8", r"model\.lora\.rank"),
        ("reference.model.path=other", "nothing needs a reference"),
        ("cluster.pools.judges.roles=actor", r"cluster\.pools\.judges\.roles='actor'"),
        ("cluster.pools.judges.node=2", r"Did you mean cluster\.pools\.judges\.nodes"),
        ("cluster.pools.main.roles=critic", "actor's pool"),
        ("cluster.pools={a:{roles:critic},b:{roles:[critic]}}", "critic is in more than one pool"),
        ("cluster.label_selector.zone='a or b'", r"cluster\.label_selector has zone: a or b.*in\(A,B\)"),
        ("cluster.pools.a={roles:critic,label_selector:{-x:a}}", r"cluster\.pools\.a\.label_selector has -x"),
        ("run.dir=s3://bucket/runs/a", r"run\.dir is a URL.* s3://\. Give a folder"),
        ("data.val_files=[a.jsonl,hdfs://host/b.parquet]", r"data\.val_files is a URL.*hub:OWNER/NAME"),
    ],
)
def test_a_wrong_setting_is_named(override, complaint):
    with pytest.raises(InputError, match=complaint):
        settings_of(override)


def test_pefts_name_for_the_rank_is_not_taken_for_a_key_of_verls_sft_trainer():
    with pytest.raises(InputError, match=r"Did you mean model\.lora\.rank"):
        compose(["recipe=sft", "model.lora.r=8"])


def test_every_setting_that_takes_a_path_refuses_a_url():
    keys = [key for key in setting_keys() if key.endswith((".path", "dir", "_files", "resume_from"))]
    keys += ["model.chat_template", "data.transform", "reward.function", "reward.functions.a.function", "run.callbacks"]
    with pytest.raises(InputError) as refusal:
        settings_of(*(f"{key}='gs://user:password@bucket/x'" for key in keys))
    assert [key for key in keys if f"{key} is a URL" not in str(refusal.value)] == []
    assert "password" not in str(refusal.value)
    settings_of("model.chat_template='https://a.b {{ messages }}'", "reward.kwargs.judge=http://judge")


def test_files_are_one_path_or_a_list():
    assert settings_of("data.val_files=a.jsonl").data.val_files == ("a.jsonl",)
    assert settings_of("data.val_files=[a.jsonl,b.parquet]").data.val_files == ("a.jsonl", "b.parquet")


def test_the_presets_need_no_further_settings():
    assert compose(["recipe=quickstart"]).algorithm.advantage == "grpo"
    sentiment = compose(["recipe=sentiment"])
    assert roles_of(sentiment) == list(ROLES)


def test_the_public_names_are_those_that_the_manual_lists():
    table = (ROOT / "docs" / "python.md").read_text().partition("| `windlass.` | Use |")[2].partition("\n\n")[0]
    listed = {name for cell in re.findall(r"(?m)^\|(.*?)\|", table) for name in re.findall(r"`(\w+)", cell)}
    assert listed == set(windlass.__all__)
    assert all(callable(getattr(windlass, name)) for name in listed)


def test_the_defaults_file_and_the_manuals_page_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_settings.py"))
    assert script["CONFIG"].read_text() == script["config_text"](), "run scripts/write_settings.py"
    assert script["PAGE"].read_text() == script["page_text"](), "run scripts/write_settings.py"
    assert [entry.key for entry in entries() if not entry.meaning.endswith(".")] == []


def test_trls_names_are_real_and_lead_to_real_settings():
    import peft
    import trl

    configs = (trl.GRPOConfig, trl.SFTConfig, trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig)
    theirs = {name for config in configs for name in config.__dataclass_fields__}
    of_trainers = {"train_dataset", "eval_dataset", "reward_funcs", "peft_config"}
    of_trainers |= {"tools", "environment_factory", "rollout_func"}
    older_or_guessed = {"max_prompt_length", "warmup_ratio", "batch_size", "lora_rank"}
    assert TRL_NAMES.keys() - theirs <= of_trainers | older_or_guessed
    assert all(is_setting(key) for hint in TRL_NAMES.values() for key in re.findall(r"\w+\.[\w.]+", hint))


def test_text_cannot_steer_the_terminal(capsys):
    Display().line("[bold]x[/bold] :smile: \x1b[2J\r\x07")
    assert capsys.readouterr().out == "[bold]x[/bold] :smile: \\x1b[2J\\r\\x07\n"


def test_the_list_of_rewards_can_be_deleted_as_in_the_first_release():
    assert settings_of("~reward.functions").reward.functions == {}
    assert list(settings_of("~reward.functions", "+reward.functions=[format]").reward.functions) == ["format"]
