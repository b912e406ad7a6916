import shutil

import pytest
import tiny
from harness import REWARDS, tiny_run
from hosts import Cluster, network

pytest.register_assert_rewrite("jobs")


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    """Yield two nodes with two devices each, of the module's KIND. The second node has variables of its own."""
    folder = tmp_path_factory.mktemp("cluster")
    with network(folder, ["head", "node1", "node2"]) as hosts:
        own = {"CCL_ATL_TRANSPORT": "mpi", "CUDA_VISIBLE_DEVICES": "5,3", "NCCL_SOCKET_IFNAME": "its_own"}
        yield Cluster(folder, hosts, request.module.KIND, [{}, own])


@pytest.fixture
def ppo(model, tmp_path):
    """Return the overrides of a run with all five roles, whose rows and reward are in the job's working directory."""
    work = tmp_path / "work"
    work.mkdir()
    tiny.write_rows(work / "rows.jsonl", [{"prompt": "say " + "x" * number} for number in range(5)])
    shutil.copy(REWARDS, work)
    judge = model(classifier=True, num_labels=1)
    overrides = ["recipe=ppo", "reward.function=user_rewards.py:varied", f"reward.model.path={judge}"]
    overrides += ["algorithm.kl_reward_coef=0.1", "actor.lr=1e-3", "actor.tokens_per_micro_batch=60", "run.steps=3"]
    return tiny_run(model("gemma2"), "rows.jsonl", *overrides, "rollout.samples_per_prompt=2", "run.dump_rollouts=true")
