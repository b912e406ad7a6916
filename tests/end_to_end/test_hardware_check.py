"""scripts/hardware_check.sh, and the table that is made from its files."""

import json
import os
import subprocess
import sys
import time

import pytest
from harness import ROOT

pytestmark = pytest.mark.long


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return pytest.importorskip("hardware_check")


def test_the_table_of_hardware_has_just_what_the_files_say(script):
    section = (ROOT / "docs" / "devices.md").read_text().partition("## What has run")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    reports = [json.loads(file.read_text()) for file in (ROOT / "docs" / "hardware").glob("*.json")]
    assert rows and sorted(rows) == sorted(map(script.table_row, reports))


def test_it_goes_on_past_a_crash_and_a_hang_and_keeps_their_fallbacks(script, tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "hardware_parts.py").write_text(
        """if True:
        import faulthandler, json, os, pathlib, signal, socket, sys, time
        faulthandler.register(signal.SIGUSR1)
        write = lambda **result: pathlib.Path("result.json").write_text(json.dumps(result))
        write(fallbacks=[f"no {sys.argv[1]}, because of {os.getcwd()} on {socket.gethostname()}"])
        if sys.argv[1] == "doctor":
            os.abort()
        def stuck():
            time.sleep(1000)
        stuck() if sys.argv[1] == "plan" else write(ok=True, summary="fine")
        """
    )
    monkeypatch.setattr(script, "ROOT", tmp_path)
    monkeypatch.setattr(script, "STAGES", {("machine", "doctor"): 0, ("plan",): 0, ("grpo",): script.LIMIT_S - 8})
    (scratch := tmp_path / "scratch").mkdir()
    script.check(["doctor", "plan", "grpo"], "cpu", tmp_path / "out.json", scratch, time.monotonic())
    report = json.loads((tmp_path / "out.json").read_text())
    doctor, plan, grpo = report["parts"].values()
    assert (report["ok"], grpo["ok"]) == (False, True)
    assert "status -6" in doctor["error"] and "out of time" in plan["error"] and "in stuck" in plan["log"]
    assert report["fallbacks"] == [
        f"{part}: no {part}, because of SCRATCH/{part} on HOST" for part in ("doctor", "plan")
    ]


@pytest.mark.slow
def test_a_part_runs_alone_without_ray_datasets_or_plotly_and_reports_a_fallback(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(ray=None, datasets=None, plotly=None)\n"
        "if sys.orig_argv[-2:] == ['resume', 'cpu']:\n"
        "    import engine.attention.tiles\n"
        "    engine.attention.tiles.TiledAttention.attend = None\n"
    )
    command = [ROOT / "scripts" / "hardware_check.sh", "--device=cpu", "resume"]
    variables = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    report = json.loads(text := (tmp_path / "hardware_check.json").read_text())
    assert result.returncode == 0 and report["ok"] and list(report["parts"]) == ["resume"], text
    assert report["machine"]["versions"]["torch"] and report["parts"]["resume"]["difference"] == 0
    assert {line.split()[1] for line in report["fallbacks"]} == {"actor:", "critic:", "rollout:"}
