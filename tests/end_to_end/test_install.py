"""Installed copies, away from the source tree."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tiny
from harness import ROOT, run_trainer, tiny_run

pytestmark = pytest.mark.slow
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def call(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, **options).stdout


@pytest.mark.parametrize("form", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_install_trains_among_the_users_own_modules(model, tmp_path, form):
    source, home, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "__pycache__"))
    if form == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *step, cwd=source)
        package = f"git+file://{source}"

    # The new environment borrows our dependencies. It doesn't read our .pth files, so it doesn't see our Windlass.
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", package, cwd=tmp_path)
    shutil.rmtree(source)
    assert call(python, "-c", "import trainer; print(trainer.__file__)", cwd=tmp_path).startswith(str(packages))
    assert not (packages / "config").exists()

    work.mkdir()
    for name in ("config", "engine", "framework", "workers"):
        (work / f"{name}.py").write_text("SCORE = 0.25")
    (work / "mine.py").write_text("import config, engine\ndef score(*_): return config.SCORE + engine.SCORE")
    tiny.write_rows(work / "rows.jsonl", [{"prompt": "one"}])
    command = [python, "-m", "trainer"] if form == "wheel" else [home / "bin" / "windlass"]
    overrides = tiny_run(model(), "rows.jsonl", "reward.function=mine.py:score", "run.dir=run")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = run_trainer(*overrides, cwd=work, command=command, env=environment)
    assert result.returncode == 0, result.stderr
    assert tiny.read_rows(work / "run" / "metrics.jsonl")[0]["critic/score/mean"] == 0.5
    assert (work / "run" / "model" / "model.safetensors").is_file()
