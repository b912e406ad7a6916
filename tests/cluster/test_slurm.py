import pytest
import tiny
from harness import ROOT, tiny_run, wait_for
from hosts import network

import windlass


@pytest.mark.slow
@pytest.mark.thorough
def test_the_slurm_script_starts_ray_trains_on_all_nodes_and_requeues_at_the_time_limit(model, tmp_path):
    """Slurm is played by two scripts. The nodes have only CPUs."""
    with network(tmp_path, ["node1", "node2"]) as hosts:
        (commands := tmp_path / "bin").mkdir()
        enter = "".join(f'--nodelist={host.name}) exec {" ".join(host.command())} "${{@:5}}";;' for host in hosts)
        (commands / "srun").write_text(f"#!/bin/bash\ncase $4 in {enter} esac")
        (commands / "scontrol").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls; echo node1; echo node2')
        for file in commands.iterdir():
            file.chmod(0o755)
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
        slurm = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]"}
        slurm |= {"SLURM_CPUS_ON_NODE": "2", "PATH": f"{commands}:{hosts[0].environment['PATH']}"}
        overrides = tiny_run(
            model(), rows, "cluster.device=cpu", f"run.dir={tmp_path}/run", "run.steps=2", "run.time_limit_s=1"
        )
        result = hosts[0].run(ROOT / "scripts" / "slurm.sh", *overrides, **slurm)
        assert result.returncode == 75, result.stdout + result.stderr
        assert "Starting cpu workers, 2 node(s) x 1" in result.stdout
        assert (tmp_path / "calls").read_text().endswith("requeue 7\n")
        wait_for(lambda: all(len(host.processes()) == 1 for host in hosts), 90)
    run = windlass.train([*overrides, "run.time_limit_s=null", "cluster.launcher=inline"])
    assert [line["step"] for line in tiny.read_rows(run / "metrics.jsonl")] == [1, 2]
