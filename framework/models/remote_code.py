"""A check of whether the user has already chosen to run the code that comes with a model."""

import json
from pathlib import Path
from typing import Any

from transformers import dynamic_module_utils


def has_run_before(folder: Path) -> bool:
    """Return whether all of this model's code is in the cache where transformers copies the code that it runs."""
    modules = set[str]()

    def note_modules(entries: dict[str, Any]) -> dict[str, Any]:
        for named in dict(entries.get("auto_map") or {}).values():
            modules.update(name.rpartition(".")[0] for name in ([named] if isinstance(named, str) else named) if name)
        return entries

    copies = Path(dynamic_module_utils.HF_MODULES_CACHE)
    try:
        for config in [*folder.glob("config.json"), *folder.glob("tokenizer_config.json")]:
            json.loads(config.read_bytes(), object_hook=note_modules)
        if not all(map(str.isidentifier, modules)):  # the config refers to another repository or folder
            return False
        files = [folder / f"{module}.py" for module in modules] + list(folder.glob("custom_generate/*.py"))
        files += [Path(other) for file in files for other in dynamic_module_utils.get_relative_import_files(file)]
        return bool(files) and all(
            file.read_bytes() in (copy.read_bytes() for copy in copies.rglob(file.name)) for file in files
        )
    except (OSError, ValueError, TypeError, AttributeError):  # unreadable code is not trusted
        return False
