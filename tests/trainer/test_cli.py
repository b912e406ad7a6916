"""The command line up to the point where a command gets its settings: files of settings, flags and help."""

import signal
import sys

import pytest
import yaml
from harness import SUPPORT, run_trainer, settings_of

from framework.settings.schema import Settings
from trainer import cli
from trainer.commands.table import COMMANDS, Command
from trainer.startup.compose import compose, restored

FILE = """\
recipe: ppo
model:
  path: m
  lora.rank: 4
data.train_files: [a.jsonl, "b, c.csv"]
data.system_prompt: |
  Say "it's so".
actor: {lr: 1e-5}
run:
  name: seed-${run.seed}
critic:
"""
OVERRIDES = ["recipe=ppo", "model.path=m", "model.lora.rank=4", "data.train_files=[a.jsonl,'b, c.csv']"]
OVERRIDES += ["data.system_prompt='Say \"it\\'s so\".\n'", "actor.lr=1e-5", "run.name=seed-0"]


@pytest.fixture
def windlass(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command line, and gives its status, its output and its jobs' settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "run.yaml").write_text(FILE)

    def run(*arguments):
        jobs = []
        monkeypatch.setattr(Command, "load", lambda _: lambda settings, *_: jobs.append(settings))
        monkeypatch.setattr(sys, "argv", ["windlass", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr()), jobs

    return run


@pytest.mark.parametrize(
    "arguments",
    [
        "--config run.yaml",
        "plan --json --config=run.yaml",
        "train run.yaml",
        "--config-name run",
        "--config-path . --config-name run.yaml",
        "doctor -cd . -cn run",
    ],
)
def test_a_file_means_what_its_overrides_do(windlass, arguments):
    assert windlass(*arguments.split()) == (0, "", [compose(OVERRIDES)])


def test_the_command_line_wins_over_the_file(windlass):
    _, output, jobs = windlass("actor.lr=1,2", "--config", "run.yaml", "-m", "recipe=rloo", "run.dir=sweep")
    found = [(job.actor.lr, job.algorithm.advantage, job.run.dir, job.model.lora.rank) for job in jobs]
    assert found == [(1, "rloo", "sweep/actor.lr-1", 4), (2, "rloo", "sweep/actor.lr-2", 4)], output


def test_what_cfg_job_prints_is_a_file_of_settings(windlass, tmp_path):
    (tmp_path / "all.yaml").write_text(windlass("run.yaml", "--cfg", "job")[1])
    assert windlass("all.yaml")[2] == [compose(OVERRIDES)]


def test_a_run_directorys_config_gives_the_runs_settings(windlass, tmp_path):
    released = SUPPORT / "format_1" / "run" / "config.yaml"
    stored = yaml.safe_load(released.read_text())
    assert windlass("--config", released) == (0, "", [restored(stored, [])])

    stored = settings_of().model_dump(mode="json")
    stored["data"]["system_prompt"], stored["run"]["name"] = "Pay ${price, or ${run.seed}", "1e3"
    stored["reward"]["kwargs"] = {"scores": {"très bien": 1, 2: None}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "environment.yaml").touch()
    assert windlass("config.yaml")[2] == [Settings.model_validate(stored)]


def test_configs_with_a_defaults_list_are_composed_by_hydra(windlass, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "mine.yaml").write_text("defaults: [config, _self_]\ncluster: {optimize_xpu_cache: true}")
    for flag in ("--config-dir", "--config-path"):
        _, output, (job,) = windlass(flag, "own", "--config-name", "mine", "recipe=quickstart")
        assert job.cluster.optimize_device_cache and "cluster.optimize_xpu_cache is deprecated" in output


@pytest.mark.parametrize(
    ("text", "arguments", "complaint"),
    [
        ("", "--config absent.yaml", "absent.yaml cannot be read: No such file"),
        ("a: [1", "bad.yaml", "bad.yaml is not a valid YAML file"),
        ("actor.lr: 1\nactor.lr: 2", "bad.yaml", "duplicate key actor.lr"),
        ("- actor.lr", "bad.yaml", "bad.yaml has to hold lines of the form `key: value`"),
        ("actor.lr=1", "bad.yaml", "bad.yaml has to hold lines"),
        ("actor: {lrr: 1}", "bad.yaml", "bad.yaml: actor.lrr is not a setting. Did you mean actor.lr?"),
        ("actor: {lr: fast}", "bad.yaml", "bad.yaml: actor.lr='fast'"),
        ("actor: 3", "bad.yaml", "bad.yaml: actor is a group"),
        ("run.name: ${absent}", "bad.yaml", "bad.yaml: "),
        ("recipe: gpro", "bad.yaml", "bad.yaml: There is no config called recipe/gpro"),
        ("defaults: [ppo]", "bad.yaml", "as in `recipe: ppo`"),
        ("", "run.yaml run.seed=x", "Error: run.seed='x'"),
        ("", "run.yaml bad.yaml", "Give one file"),
        ("actor.lr: 1", "bad.yaml actor_rollout_ref.actor.optim.lr=2", "would win over verl's"),
        ("", "recipe=run.yaml", "give --config run.yaml"),
        ("", "--config-dir . recipe=mine", "# @package _global_"),
        ("", "--config", "--config: expected one argument"),
        ("", "--learning_rate 1e-5", "Did you mean actor.lr?"),
        ("", "--actor.lr=1e-5", "Write actor.lr=VALUE"),
        ("", "grpo", "Did you mean recipe=grpo?"),
        ("", "--help rolout", "Did you mean rollout?"),
    ],
)
def test_a_wrong_file_or_flag_is_named(windlass, tmp_path, text, arguments, complaint):
    (tmp_path / "bad.yaml").write_text(text)
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe" / "mine.yaml").write_text("actor: {lr: 0.5}")
    status, output, jobs = windlass(*arguments.split())
    assert (status, jobs) == (2, []) and complaint in output, output


def test_help_fits_on_a_screen_and_does_not_import_torch(tmp_path):
    result = run_trainer("--help", cwd=tmp_path, command=[sys.executable, "-X", "importtime", "-m", "trainer"])
    lines = result.stdout.splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80 and " torch\n" not in result.stderr
    assert all(name in result.stdout for name in (*COMMANDS, *Settings.model_fields))


def test_help_leads_to_settings_commands_and_recipes(windlass):
    assert "rollout.samples_per_prompt=8  (integer)\n      The responses sampled" in windlass("--help", "rollout")[1]
    assert "CHECKPOINT FOLDER" in windlass("export", "--help")[1]
    assert "Supervised fine-tuning" in windlass("--help", "recipes")[1]
    assert windlass("--version")[1].startswith("Windlass 0.")


def test_every_command_can_be_loaded():
    assert all(callable(command.load()) for command in COMMANDS.values())
