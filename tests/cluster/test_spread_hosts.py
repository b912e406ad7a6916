"""An agent's tools and environments on the nodes of a Ray cluster."""

import os
import sys
from pathlib import Path

import pytest
from harness import wait_for
from hosting import CODE, living

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
KIND = "cuda"


def test_code_runs_on_both_nodes_and_does_not_outlive_a_killed_driver(cluster, tmp_path):
    path = os.pathsep.join([cluster.head.environment["PYTHONPATH"], str(CODE.parent)])
    script, log = Path(__file__).with_name("spread_driver.py"), tmp_path / "output"
    driver = cluster.head.start(sys.executable, script, tmp_path, log=log, PYTHONPATH=path)
    files = [tmp_path / "last0", tmp_path / "last1"]
    wait_for(lambda: driver.poll() is not None or all(map(Path.exists, files)), 400)
    assert driver.poll() is None and "Traceback" not in log.read_text(), log.read_text()
    driver.kill()
    wait_for(lambda: not living(pid for file in files for pid in file.read_text().split()), 60)
