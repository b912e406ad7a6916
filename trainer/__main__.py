"""The entry point of `python -m trainer` and of `windlass`.

Our packages have common names, so it first checks that none of the user's modules shadows them.
"""

import atexit
import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    root, here = Path(__file__).resolve().parents[1], Path.cwd().resolve()
    # `python -m` puts the working directory first on the import path. If it is in PYTHONPATH too, as in a Ray job,
    # removing it here does not help, because the workers would still have it.
    inherited = {Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    if here != root and here not in inherited:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    for name in ("workers", "engine", "framework"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            print(
                f"Error: {repr(spec.origin)[1:-1]} hides Windlass's own package {name!r}, because its folder is in "
                "PYTHONPATH or is the Ray job's working directory. Rename it, or move it to a subfolder.",
                file=sys.stderr,
            )
            sys.exit(2)

    from trainer import cli

    atexit.register(gc.freeze)  # Without this, Python spends a second at exit collecting garbage in torch's modules.
    cli.main()


if __name__ == "__main__":
    main()
