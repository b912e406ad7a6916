"""Sweeps, and running within another Hydra program."""

import re
from dataclasses import make_dataclass

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from framework.errors import InputError
from trainer.startup.compose import compose
from trainer.startup.sweeps import job_directory


@pytest.mark.parametrize(
    ("run_dir", "sweep", "job", "expected"),
    [
        ("a", "actor.lr=1,2", "actor.lr=2", "a/actor.lr-2"),
        (None, "actor.lr=range(1,3) run.seed=0", "actor.lr=2 run.seed=0", "outputs/sweep/actor.lr-2"),
        ("a/${actor.lr}", "actor.lr=1,2", "actor.lr=2", "a/2"),
        ("a/${actor.lr}", "actor.lr=1,2 recipe=a,b", "actor.lr=2 recipe=b", "a/2/actor.lr-2_recipe-b"),
        ("b", "run.dir=a,b", "run.dir=b", "b"),
        ("b", "run.dir=a,b actor.lr=1,2", "run.dir=b actor.lr=2", "b/actor.lr-2"),
        ("a", "model.path=../x,y", "model.path=../x", "a/model.path-.._x_[0-9a-f]{8}"),
        ("a", "+group@part=x,y", "+group@part=y", "a/group_part-y_[0-9a-f]{8}"),
    ],
)
def test_the_directory_of_a_sweeps_job(run_dir, sweep, job, expected):
    assert re.fullmatch(expected, directory_of(run_dir, sweep, job))


def directory_of(run_dir, sweep, job):
    config = OmegaConf.create({"run": {"dir": run_dir}, "actor": {"lr": 2}})
    own = {"sweeper": {}, "sweep": {"dir": "outputs/sweep", "subdir": "."}, "job": {"num": 1}}
    return job_directory(config, OmegaConf.create(own | {"overrides": {"task": job.split()}}), sweep.split())


def test_a_secret_value_has_a_directory_of_its_own_that_does_not_show_it(tmp_path):
    def name(parent, sweep, value):
        key = "++reward.kwargs.target_key"
        return directory_of(str(tmp_path / parent), f"{key}={sweep}", f"{key}={value}").rpartition("/")[2]

    gold = name("a", "gold,silver", "gold")
    assert re.fullmatch(r"reward\.kwargs\.target_key-[0-9a-f]{12}", gold)
    assert gold == name("a", "bronze,gold,silver", "gold") != name("a", "bronze,gold,silver", "bronze")
    assert gold != name("b", "gold,silver", "gold")


def test_a_callers_own_hydra_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("config", make_dataclass("Theirs", [("mine", int, 1)]))
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert compose(["recipe=quickstart", "run.seed=3"]).run.seed == 3
        with pytest.raises(InputError):
            compose(["recipe=absent"])
        assert GlobalHydra.instance().hydra is theirs and str(hydra.version.getbase()) == "1.2"
        assert hydra.compose("config") == {"mine": 1}
    assert not GlobalHydra.instance().is_initialized()
