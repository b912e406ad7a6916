"""The start of a loader process: `__main__.py SOCKET_FD`."""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_windlass", Path(__file__).parents[2] / "__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.agents.host.loader").main(int(sys.argv[1]))
