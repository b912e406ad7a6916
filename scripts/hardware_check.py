"""Try Windlass on one device, and write what happened to one JSON file. docs/devices.md describes the parts."""

# Each part has a process of its own, and this one uses only the standard library. So the file is written whatever is
# missing, crashes or hangs.

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
LIMIT_S = 470.0
# The parts of a stage run in parallel. Each stage reserves these seconds, and may use all that later ones have not.
STAGES = {
    ("machine",): 0,
    ("doctor",): 25,
    ("plan",): 140,
    ("benchmark",): 110,
    ("tests", "grpo", "ppo", "resume"): 120,
}
PARTS = [part for stage in STAGES for part in stage][1:]
_LOG_TAIL = 6000


def start(
    part: str, device: str, defaults: Mapping[str, str], scratch: Path, stack: ExitStack
) -> subprocess.Popen[bytes]:
    (folder := scratch / part).mkdir()
    paths = [str(ROOT), str(scratch / "wheels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "WINDLASS_LOCK_DIR": str(folder)}
    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", ROOT / "scripts" / "hardware_parts.py", part, device],
        cwd=folder,
        env={**defaults, **os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=stack.enter_context((folder / "log").open("wb")),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    stack.callback(end, process, signal.SIGKILL)
    return process


def end(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a device's driver may never end
        process.wait(0.5)


def outcome(process: subprocess.Popen[bytes], folder: Path, deadline: float) -> dict[str, Any]:
    """Wait for a part, and return what it wrote, or else how it ended."""
    try:
        ending = f"It ended with status {process.wait(max(deadline - time.monotonic(), 0))}."
    except subprocess.TimeoutExpired:
        ending = "It ran out of time."
        end(process, signal.SIGUSR1)  # this signal makes it print its stacks
    file = folder / "result.json"
    result = json.loads(file.read_bytes()) if file.exists() else {}
    if "ok" not in result:
        result |= {"ok": False, "error": ending}
    return result | ({} if result["ok"] else {"log": (folder / "log").read_text(errors="replace")[-_LOG_TAIL:]})


def table_row(report: Mapping[str, Any]) -> str:
    """Return the report's line in the table of docs/devices.md."""
    machine, parts = report["machine"], report["parts"]
    plan, benchmark = (parts.get(name, {}) for name in ("plan", "benchmark"))
    failed = [name for name, part in parts.items() if not part["ok"]]
    cells = [
        f"{machine['model']}, {machine['dtype']}",
        ", ".join(machine["versions"][name] for name in ("python", "torch", "transformers")),
        f"Failed: {', '.join(failed)}" if failed else f"Passed in {report['seconds']:.0f} s",
        str(len(report["fallbacks"])),
        f"{plan['predicted_gib']:.2f} / {plan['measured_gib']:.2f}" if "measured_gib" in plan else "",
        f"{benchmark['times_as_fast']:.1f}" if benchmark.get("ok") else "",
        f"{share:.0%}" if (share := benchmark.get("update_share_of_peak")) else "",
    ]
    return f"| {' | '.join(cells)} |"


def write(report: Mapping[str, Any], file: Path, scratch: Path) -> None:
    """Write the report without the host's name or the user's folders, since the file is meant to be shared."""
    text = json.dumps(report, indent=1)
    for folder, name in {scratch: "SCRATCH", Path(sys.prefix): "PYTHON", ROOT: "WINDLASS", Path.home(): "HOME"}.items():
        text = text.replace(str(folder), name) if folder != folder.parent else text
    host = re.escape(socket.gethostname())
    file.write_text(re.sub(rf'(?<="hostname": "){host}(?=")|(?<= on ){host}\b|\b{host}(?= \()', "HOST", text) + "\n")


def check(parts: Sequence[str], device: str, file: Path, scratch: Path, began: float) -> dict[str, Any]:
    stages = [(own, s) for stage, s in STAGES.items() if (own := [p for p in stage if p in (*parts, "machine")])]
    report: dict[str, Any] = {"format": 1, "date": time.strftime("%Y-%m-%d"), "ok": False, "machine": {}, "parts": {}}
    for number, (stage, _) in enumerate(stages, start=1):
        deadline = began + LIMIT_S - sum(reserved for _, reserved in stages[number:])
        # Parts get the variables that Ray's workers start with. When they run in parallel, their threads must not spin.
        defaults = report["machine"].get("variables", {}) | ({"OMP_WAIT_POLICY": "passive"} if stage[1:] else {})
        with ExitStack() as stack:
            for part, process in {part: start(part, device, defaults, scratch, stack) for part in stage}.items():
                result = outcome(process, scratch / part, deadline)
                (report if part == "machine" else report["parts"])[part] = result
                print(f"{'ok' if result['ok'] else 'FAILED':<7}{part}: {result.get('error') or result['summary']}")
        results = {"machine": report["machine"]} | report["parts"]
        report["fallbacks"] = [f"{part}: {text}" for part, own in results.items() for text in own.get("fallbacks", ())]
        report["ok"] = number == len(stages) and all(result["ok"] for result in results.values())
        report["seconds"] = round(time.monotonic() - began, 1)
        write(report, file, scratch)
    return report


def main(scratch: Path) -> int:
    began, parser = time.monotonic(), argparse.ArgumentParser("hardware_check.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--device", default="auto", help="as cluster.device")
    parser.add_argument("--output", type=Path, default=Path("hardware_check.json"), help="default: %(default)s")
    parser.add_argument("--wheels", type=Path, help="a folder of packages that this Python lacks, for this check only")
    given = parser.parse_args()
    if unknown := [part for part in given.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(PARTS)}")
    if given.wheels:
        install = ["install", "--quiet", "--no-index", "--no-deps", "--target", str(scratch / "wheels")]
        wheels = sorted(given.wheels.resolve().glob("*.whl"))
        if not wheels or subprocess.run([sys.executable, "-m", "pip", *install, *wheels]).returncode:
            parser.error(f"{given.wheels} holds no wheels that this Python can install")
    try:
        given.output.open("a").close()
    except OSError as error:
        parser.error(f"cannot write {given.output}: {error.strerror}")
    report = check(given.parts or PARTS, given.device, given.output, scratch, began)
    for text in report["fallbacks"]:
        print(f"Fallback in {text}")
    if report["machine"]["ok"] and not given.parts:
        print(table_row(report))
    print(f"The check {'passed' if report['ok'] else 'failed'}. Its results are in {given.output}")
    return not report["ok"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the parts are ended too
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(prefix="windlass-check-") as name:
        sys.exit(main(Path(name)))
