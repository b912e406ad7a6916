"""Sweeps, and running within another Hydra program."""

import re
from dataclasses import make_dataclass

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from framework.errors import InputError
from trainer.compose import compose
from trainer.sweeps import job_directory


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
        ("a", "++reward.kwargs.token=Ab,Cd", "++reward.kwargs.token=Cd", "a/1"),
    ],
)
def test_the_directory_of_a_sweeps_job(run_dir, sweep, job, expected):
    config = OmegaConf.create({"run": {"dir": run_dir}, "actor": {"lr": 2}})
    own = {"sweeper": {}, "sweep": {"dir": "outputs/sweep", "subdir": "."}, "job": {"num": 1}}
    own = OmegaConf.create(own | {"overrides": {"task": job.split()}})
    assert re.fullmatch(expected, job_directory(config, own, sweep.split()))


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
