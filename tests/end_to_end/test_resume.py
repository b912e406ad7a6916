"""Stopping a run, and going on with it."""

import errno
import json
import os
import pickle
import shutil
import signal
import sys
import time
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path

import offline_rows
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import transformers
from harness import SUPPORT, offline_run, role_on, settings_of, tiny_run, weights_of

import windlass
from engine.devices.world import World
from engine.training.shards import saved_weights
from framework.errors import InputError, OutOfTime, RunError
from framework.models.sources import find_model
from trainer.commands.export import export_checkpoint
from trainer.recipes.learner import Learner
from trainer.store.checkpoints import checkpoint_paths
from trainer.store.rundir import RunDirectory
from workers.process.model_worker import ModelWorker

PPO = ["recipe=ppo", "algorithm.kl_reward_coef=0.1", "algorithm.kl_target=0.01", "algorithm.kl_horizon_sequences=20"]
PPO += ["critic.lr=1e-2", "rollout.max_new_tokens=5", "rollout.samples_per_prompt=2"]
COMMON = ["data.rows_per_step=2", "actor.lr=1e-2", "actor.lr_schedule=linear", "run.steps=4", "cluster.launcher=inline"]

pytestmark = pytest.mark.slow
MEASURED = ("timing", "perf/max", "perf/peak", "perf/sampling_s", "perf/device_s", "perf/experience", "perf/learning")


@pytest.fixture
def command(model, tmp_path):
    """Return a function that gives a run's overrides. Step 2 ends an epoch, and the model has tied embeddings."""

    def overrides(kind, *more):
        recipe = "reward_model" if kind == "reward_model" else "dpo" if "dpo" in kind else "sft"
        file = offline_rows.write(tmp_path, recipe)
        run = tiny_run(model("qwen3"), file, *PPO) if kind == "ppo" else offline_run(recipe, model("qwen3"), file)
        lora = ["model.lora.rank=2"] * ("lora" in kind)
        return [*run, *lora, *COMMON, "cluster.device=cpu", f"data.val_files={file}", f"run.dir={tmp_path}/run", *more]

    return overrides


@pytest.fixture
def signal_at(monkeypatch):
    """Yield a function that has this process signalled, once, as the actor's update of a step begins."""
    previous, learn = signal.signal(signal.SIGINT, signal.default_int_handler), Learner.learn

    def arrange(at_step, *numbers):
        waiting = list(numbers)

        def signalled(learner, batch, step, meter):
            while waiting and (step, learner.role.name) == (at_step, "actor"):
                signal.raise_signal(waiting.pop(0))
            return learn(learner, batch, step, meter)

        monkeypatch.setattr(Learner, "learn", signalled)

    yield arrange
    signal.signal(signal.SIGINT, previous)


def saved(run):
    return [int(path.name.removeprefix("step_")) for path in checkpoint_paths(run)]


def exported(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


def results(run):
    return [
        {k: v for k, v in line.items() if not k.startswith(MEASURED)} for line in tiny.read_rows(run / "metrics.jsonl")
    ]


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("ppo", 2),
        ("sft", 1),
        *(pytest.param(*c, marks=pytest.mark.slow) for c in [("dpo", 3), ("lora-dpo", 2), ("sft", 4)]),
    ],
)
def test_a_stopped_run_ends_bit_for_bit_like_one_that_was_not(command, tmp_path, signal_at, kind, step):
    whole = windlass.train(command(kind, f"run.dir={tmp_path}/whole", "run.val_every=2"))
    signal_at(step, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        windlass.train(command(kind, "run.val_every=2"))
    assert saved(tmp_path / "run") == [step]
    run = windlass.train(command(kind, "run.val_every=2"))
    assert exported(run) == exported(whole)
    assert results(run) == results(whole) and [line["step"] for line in results(run)] == [0, 1, 2, 3, 4]
    loaded = tiny.eager(run / "model")
    assert loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    if "lora" in kind:
        assert all("lora_" in name for name, _ in saved_weights(checkpoint_paths(run)[0] / "actor", ""))


def test_a_second_ctrl_c_exits_without_saving(command, tmp_path, signal_at):
    for count, expected in ((2, []), (1, [2])):
        signal_at(2, *[signal.SIGINT] * count)
        with pytest.raises(KeyboardInterrupt):
            windlass.train(command("sft"))
        assert saved(tmp_path / "run") == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "error"), [("os.kill(os.getppid(), 15); time.sleep(600)", SystemExit), ("1 / 0", RunError)]
)
def test_a_signal_or_a_bug_in_the_reward_saves_the_step_before(command, tmp_path, capsys, trouble, error):
    """The fifth call is the second step's. Once the code is mended, the run goes on."""
    source = "import os, time\ncalls = []\ndef f(*_):\n calls.append(1)\n if len(calls) == 5: {}\n return len(calls)"
    overrides = command("ppo", f"reward.function={tmp_path}/mine.py:f", "data.val_files=null", "reward.timeout_s=900")
    (tmp_path / "mine.py").write_text(source.format(trouble))
    with pytest.raises(error):
        windlass.train(overrides)
    assert saved(tmp_path / "run") == [1]
    (tmp_path / "mine.py").write_text(source.format("pass"))
    assert [line["step"] for line in results(windlass.train([*overrides, "actor.lr=0.5"]))] == [1, 2, 3, 4]
    assert "Changed since the last start: actor.lr, from 0.01 to 0.5" in capsys.readouterr().out


def test_the_time_limit_saves_before_a_step_that_would_overrun_it(command, tmp_path):
    for step in (1, 2):
        with pytest.raises(OutOfTime):
            windlass.train(command("sft", "run.time_limit_s=0.001"))
        assert saved(tmp_path / "run")[0] == step


def test_more_steps_continue_a_finished_run_and_keep_its_model(command, capsys):
    first = exported(run := windlass.train(command("sft", "run.steps=1")))
    assert exported(windlass.train(command("sft", "run.steps=1"))) == first
    assert "The run is finished" in capsys.readouterr().out
    windlass.train(command("sft", "run.steps=null", "run.epochs=2", "data.rows_per_step=1"))
    assert [line.get("training/epoch") for line in results(run)] == [None, 0, 0, 1, 1, 1]
    assert (run / "model_step_1" / "model.safetensors").read_bytes() == first != exported(run)


def test_what_would_mix_two_runs_is_refused_and_changes_nothing(command, model, tmp_path):
    run = windlass.train(command("sft", "run.steps=2"))
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    other_rows = tiny.write_rows(tmp_path / "other.jsonl", offline_rows.ROWS["sft"][::-1])
    for overrides, complaint in [
        (command("sft", f"model.path={model('qwen3', seed=1)}"), "another model. "),
        (command("sft", f"data.train_files={other_rows}"), "another data"),
        (command("dpo"), r"another recipe \(sft, not dpo\)"),
        (command("lora-sft"), "another adapter"),
        (command("sft", "run.seed=1"), "another order of the rows"),
        (command("sft", "data.max_rows=50"), r"another choice of rows .*\(None, not max_rows 50\)"),
        (command("sft", "data.special_tokens_as_text=true"), r"special_tokens_as_text \(False, not True\)"),
        (command("sft", "run.steps=1"), "at step 2 already"),
        (command("sft", f"run.resume_from={run}"), "starts a new run"),
    ]:
        with pytest.raises(InputError, match=complaint):
            windlass.train(overrides)
    with closing(RunDirectory(str(run))), pytest.raises(InputError, match="in use"):
        windlass.train(command("sft"))
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(command, capsys):
    overrides = command("sft", "run.save_every=1", "run.keep_checkpoints=4")
    expected = exported(run := windlass.train(overrides)), results(run)
    shutil.rmtree(run / "model")
    truncated, flipped = (next(run.glob(f"checkpoints/step_{step}/actor/*.distcp")) for step in (4, 3))
    os.truncate(truncated, 1000)
    flipped.write_bytes((data := flipped.read_bytes())[:5000] + bytes([data[5000] ^ 1]) + data[5001:])
    (run / "checkpoints" / "step_2" / "state.json").write_text("{")
    (run / "checkpoints" / "step_5.abc.partial").mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tra')
    assert (exported(windlass.train(overrides)), results(run)) == expected
    shown = capsys.readouterr().out
    assert all(f"step_{step} is damaged" in shown for step in (2, 3, 4)) and "checkpoints/step_1\n" in shown
    assert [line["step"] for line in tiny.read_rows(run / "metrics_redone.jsonl")] == [2, 3, 4]
    assert saved(run) == [4, 3, 2, 1] and not list(run.glob("checkpoints/*.partial"))

    tiny.edit_json(run / "checkpoints" / "step_4" / "state.json", format=999)
    with pytest.raises(InputError, match="needs a newer Windlass"):
        windlass.train(overrides)


@pytest.mark.parametrize("host_bytes", [2**40, 0], ids=["in the background", "without room for a copy"])
def test_a_full_disk_leaves_the_earlier_checkpoint(command, tmp_path, monkeypatch, capsys, host_bytes):
    monkeypatch.setattr(World, "free_host_bytes", lambda world: host_bytes)
    begin = ModelWorker.begin_save

    def begin_save(worker, folder):
        if not folder.parent.name.startswith("step_1."):
            folder.mkdir(parents=True)
            (folder / "__0_0.distcp").symlink_to("/dev/full")
        begin(worker, folder)

    monkeypatch.setattr(ModelWorker, "begin_save", begin_save)
    run = windlass.train(command("sft", "run.save_every=1", "run.keep_checkpoints=1", "run.steps=3"))
    assert "Step 2 is not saved" in (shown := capsys.readouterr().out) and "No space left" in shown
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_1"]


@pytest.mark.slow
def test_a_save_holds_its_own_step_while_training_goes_on(command, tmp_path, monkeypatch):
    save = torch.distributed.checkpoint.save
    monkeypatch.setattr("torch.distributed.checkpoint.save", lambda *a, **k: (time.sleep(0.5), save(*a, **k)))
    constant = ["actor.lr_schedule=constant", "run.save_every=2"]
    run = windlass.train(command("sft", *constant))
    export_checkpoint([str(run / "checkpoints" / "step_2"), str(tmp_path / "out")])
    short = windlass.train(command("sft", *constant, "run.steps=2", f"run.dir={tmp_path}/short"))
    assert exported(tmp_path / "out") == exported(short) != exported(run)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_newest_and_the_best_are_kept(command, monkeypatch, signal_at, is_stopped):
    losses = iter([9, 5, 1, 4, 3, 2])
    monkeypatch.setattr(
        "trainer.recipes.offline.OfflineRecipe.validate",
        lambda recipe, step: ([], {"val/loss": next(losses), "timing_s/testing": 0}),
    )
    overrides = command("sft", "run.steps=5", "run.val_every=1", "run.keep_best=true", "run.keep_checkpoints=1")
    if is_stopped:  # before the best step is validated
        signal_at(2, signal.SIGTERM)
        with pytest.raises(SystemExit):
            windlass.train(overrides)
    assert saved(windlass.train(overrides)) == [5, 2]


def test_a_stop_saves_even_if_nobody_reads_the_output(command, tmp_path, signal_at):
    reading, writing = os.pipe()
    os.close(reading)
    signal_at(1, signal.SIGTERM)
    with (
        suppress(BrokenPipeError),
        open(writing, "w") as pipe,
        redirect_stdout(pipe),
        pytest.raises(SystemExit, match="143"),
    ):
        windlass.train(command("sft"))
    assert saved(tmp_path / "run") == [1]


@pytest.mark.parametrize(("error", "raised"), [(MemoryError(), MemoryError), (OSError(errno.ENOSPC, "full"), RunError)])
def test_a_save_under_way_outlives_an_error(command, tmp_path, monkeypatch, error, raised):
    learn = Learner.learn

    def failing(learner, batch, step, meter):
        if step == 3:
            raise error
        return learn(learner, batch, step, meter)

    monkeypatch.setattr(Learner, "learn", failing)
    with pytest.raises(raised):
        windlass.train(command("sft", "run.save_every=2"))
    assert saved(tmp_path / "run") == [2]


def test_a_finished_run_is_not_rewound_for_lack_of_its_last_checkpoint(command):
    run = windlass.train(command("sft", "run.save_every=2"))
    metrics = (run / "metrics.jsonl").read_text()
    shutil.rmtree(run / "checkpoints" / "step_4")
    windlass.train(command("sft"))
    with pytest.raises(InputError, match="at step 4 already"):
        windlass.train(command("sft", "run.steps=3"))
    for name in ("checkpoints", "model"):
        shutil.rmtree(run / name)
    with pytest.raises(InputError, match="finished run"):
        windlass.train(command("sft"))
    assert (run / "metrics.jsonl").read_text() == metrics


def test_a_new_run_from_anothers_checkpoint(command, model, tmp_path):
    run = windlass.train(command("sft", "run.save_every=2"))
    branch = windlass.train(command("sft", f"run.resume_from={run}/checkpoints/step_2", f"run.dir={tmp_path}/branch"))
    assert exported(branch) == exported(run) and results(branch) == results(run)[3:]

    dpo = windlass.train(command("dpo", f"run.resume_from={run}", f"run.dir={tmp_path}/dpo", "run.steps=1"))
    expected = offline_rows.loss("dpo", tiny.eager(run / "model"), tiny.eager(model("qwen3")))
    assert results(dpo)[0]["val/loss"] == pytest.approx(expected.item(), rel=1e-3)
    for kind, name, complaint in [("lora-sft", run, "another adapter"), ("sft", tmp_path, "neither a checkpoint")]:
        with pytest.raises(InputError, match=complaint):
            windlass.train(command(kind, f"run.resume_from={name}", f"run.dir={tmp_path}/refused"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora-sft", "reward_model"])
def test_export_gives_what_the_run_wrote(command, model, tmp_path, kind):
    source = shutil.copytree(model("qwen3", dtype=torch.bfloat16), tmp_path / "source")
    run = windlass.train(command(kind, f"model.path={source}", "run.steps=2", "data.system_prompt='\\${a}'"))
    export_checkpoint([str(run), str(out := tmp_path / "out")])
    files = [file.relative_to(run) for name in ("model", "adapter") for file in run.glob(f"{name}/*")]
    assert len(files) > 3
    for file in files:
        ours, theirs = ((folder / file).read_bytes() for folder in (run, out))
        assert ours == theirs or sorted(ours.replace(b",", b"").split()) == sorted(theirs.replace(b",", b"").split())

    moved = source.rename(tmp_path / "moved")
    for arguments, complaint in [
        ([out, f"model.path={moved}"], "already holds model"),
        ([tmp_path / "new"], "is not a folder"),
        ([tmp_path / "new", f"model.path={model('qwen3')}"], "not the model"),
        ([tmp_path / "new", "actor.lr=1"], "takes only"),
        ([], "Usage"),
    ]:
        with pytest.raises(InputError, match=complaint):
            export_checkpoint([str(run), *map(str, arguments)])
    export_checkpoint([str(run), str(tmp_path / "new"), f"model.path={moved}", "model.export_dtype=fp32"])
    assert json.loads((tmp_path / "new" / "model" / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.slow
def test_resuming_on_another_number_of_ranks(command, tmp_path):
    """The run goes from one rank to two and back."""
    constant = ["actor.lr_schedule=constant", "actor.lr=1e-3"]
    whole = windlass.train(command("ppo", *constant, f"run.dir={tmp_path}/whole", "run.steps=5"))
    windlass.train(command("ppo", *constant, "run.steps=1"))
    windlass.train(command("ppo", *constant, "run.steps=3", "cluster.launcher=ray", "cluster.devices_per_node=2"))
    run = windlass.train(command("ppo", *constant, "run.steps=5"))
    start, ours, theirs = (
        torch.nn.utils.parameters_to_vector(tiny.eager(folder).parameters())
        for folder in (run / "model_step_1", run / "model", whole / "model")
    )
    assert (ours - theirs).norm() < 2e-3 * (theirs - start).norm()
    for name in ("critic/vf_loss", "actor/reward_kl_penalty_coeff"):
        assert results(run)[-1][name] == pytest.approx(results(whole)[-1][name], rel=1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("entry", ["code", "bytes"])
def test_a_checkpoints_index_runs_no_code(pool, model, tmp_path, entry):
    """torch would unpickle the index, and the data of any entry in it that is not a tensor."""

    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    actor, folder = role_on(pool, model(), training=settings_of().actor), tmp_path / "actor"
    dcp.save({f"weights/{name}": Touch() for name in weights_of(pool, "actor")}, checkpoint_id=folder, no_dist=True)
    if entry == "code":
        (folder / ".metadata").write_bytes(pickle.dumps(Touch()))
    for read in (lambda: actor.load(folder, with_optimizer=False), lambda: list(saved_weights(folder, "model."))):
        with pytest.raises(InputError, match="might run code"):
            read()
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_allow_its_models_code(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SUPPORT / "format_1", tmp_path / "copy"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    state = json.loads((file := checkpoint_paths(Path("run"))[0] / "state.json").read_text())
    folder = Path(state["settings"]["model"]["path"])
    family = transformers.AutoConfig.from_pretrained(folder).__class__.__name__
    (folder / "own.py").write_text(
        f"open('ran', 'w')\nimport transformers\nclass {family}(transformers.{family}): pass"
    )
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": f"own.{family}"})
    state["settings"]["model"]["trust_remote_code"] = True
    state["identity"]["model"] = find_model("model.path", str(folder)).fingerprint
    file.write_text(json.dumps(state))
    with pytest.raises(InputError, match=r"add model\.trust_remote_code=true"):
        export_checkpoint(["run", "exported"])
    assert not Path("ran").exists()
    export_checkpoint(["run", "exported", "model.trust_remote_code=true"])
    assert Path("ran").exists() and Path("exported/model/own.py").exists()
    export_checkpoint(["run", "again"])  # this user has run that very code
    assert Path("again/model/own.py").exists()
    (folder / "own.py").write_text("open('changed', 'w')")
    with pytest.raises(InputError, match=r"add model\.trust_remote_code=true"):
        export_checkpoint(["run", "once more"])
    assert not Path("changed").exists()


def test_a_run_in_format_1_resumes(tmp_path, monkeypatch):
    """The folder was written by the version that introduced the format, on two ranks. It must never be made anew."""
    monkeypatch.chdir(shutil.copytree(SUPPORT / "format_1", tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    export_checkpoint(["run", "exported"])
    assert sum(p.double().abs().sum().item() for p in tiny.eager("exported/model").parameters()) == pytest.approx(
        expected["sum_of_weights"], rel=1e-9
    )
    with pytest.raises(InputError, match="another choice of rows"):  # which that version did not have
        windlass.train([*expected["overrides"], "data.weights=[1]"])
    steps = results(windlass.train(expected["overrides"]))
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert {name: steps[-1][name] for name in expected["step_4"]} == pytest.approx(expected["step_4"], rel=1e-3)
