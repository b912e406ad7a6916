"""An agent's tools and environments on the nodes of a Ray cluster."""

import os
import sys
from pathlib import Path

import jobs
import pytest
import tiny
from agent_model import save_agent_model
from harness import wait_for
from hosting import CODE, living

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
KIND = "cuda"

PROGRAM = """
import socket
from openai import OpenAI

def run(row, model):
    reply = OpenAI().chat.completions.create(model=model, messages=[{"role": "user", "content": row["prompt"]}])
    return {"score": reply.usage.completion_tokens, "node": socket.gethostname()}
"""


def test_programs_on_both_nodes_reach_the_driver_and_are_trained(cluster, tmp_path):
    (tmp_path / "work").mkdir(exist_ok=True)
    (tmp_path / "work" / "mine.py").write_text(PROGRAM)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    settings = [f"model.path={save_agent_model(tmp_path / 'model')}", f"data.train_files={rows}", "model.dtype=fp32"]
    settings += ["agent.program=mine.py:run", "agent.spread=true", "agent.listen_host=0.0.0.0"]
    settings += ["cluster.nodes=2", "cluster.devices_per_node=1", "rollout.max_new_tokens=8", "run.dump_rollouts=true"]
    job = jobs.Job(cluster, tmp_path, settings)
    assert job.status == 0, job.output
    assert {line["reward"]["node"] for line in tiny.read_rows(job.run / "rollouts/step_1.jsonl")} == {"node1", "node2"}
    assert tiny.read_rows(job.run / "metrics.jsonl")[0]["actor/grad_norm"] > 0


def test_code_runs_on_both_nodes_and_does_not_outlive_a_killed_driver(cluster, tmp_path):
    path = os.pathsep.join([cluster.head.environment["PYTHONPATH"], str(CODE.parent)])
    script, log = Path(__file__).with_name("spread_driver.py"), tmp_path / "output"
    driver = cluster.head.start(sys.executable, script, tmp_path, log=log, PYTHONPATH=path)
    files = [tmp_path / "last0", tmp_path / "last1"]
    wait_for(lambda: driver.poll() is not None or all(map(Path.exists, files)), 400)
    assert driver.poll() is None and "Traceback" not in log.read_text(), log.read_text()
    driver.kill()
    wait_for(lambda: not living(pid for file in files for pid in file.read_text().split()), 60)
