"""The keys of the cache. Each has to change with everything that changes what is stored under it."""

import hashlib
import inspect
import json
import os
import re
import sys
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from framework.settings.schema import DataSettings

_LIBRARIES = ("jinja2", "numpy", "pyarrow", "tokenizers", "transformers")
# These settings act only on rows that are tokenised already, or enter the key separately.
_NOT_IN_KEYS = {"train_files", "val_files", "val_share", "transform", "cache_dir"}
_NOT_IN_KEYS |= {"weights", "max_rows", "max_val_rows", "rows_per_step", "shuffle"}
_DATE_FORMAT = re.compile(r"""strftime_now(?:\s*\(\s*(["'])(.*?)\1\s*\))?""")


def _digest(file: str | Path) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


# The code is hashed at import, so that the key matches the running code even if other code is installed later.
_OUR_CODE = [_digest(file) for file in sorted(Path(__file__).parents[2].rglob("[!.]*.py"))]


def key_of(*parts: Any) -> str:
    """Return a digest of these parts, of the framework's code, and of the libraries' versions."""
    return hashlib.sha256(json.dumps([_OUR_CODE, _versions(), parts], default=repr).encode()).hexdigest()[:32]


def settings_key(data: DataSettings, *unused: str) -> dict[str, Any]:
    """Return the data's settings for a key, leaving out only those that are known not to matter."""
    return data.model_dump(exclude={*_NOT_IN_KEYS, *unused})


def tokenizer_key(tokenizer: Any) -> str:
    if tokenizer.is_fast:  # the two entries that are left out hold the options of the latest call
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        files = [file for file in tokenizer.init_kwargs.values() if isinstance(file, str) and os.path.isfile(file)]
        rules = [sorted(tokenizer.get_vocab().items()), str(tokenizer.init_kwargs), list(map(_digest, files))]
    # a model may bring its own tokenizer code
    code = [type(tokenizer).__name__, _digest(inspect.getfile(type(tokenizer)))]
    options = [tokenizer.split_special_tokens, tokenizer.clean_up_tokenization_spaces]
    return key_of(rules, code, sorted(tokenizer.special_tokens_map.items()), options)


def template_key(template: str | dict[str, str] | None) -> str:
    """Return a digest of a chat template and of the dates and times that it may write now."""
    texts = template.values() if isinstance(template, dict) else [template or ""]
    formats = [found[2] or "%Y-%m-%d" for text in texts for found in _DATE_FORMAT.finditer(text)]
    return key_of(template, [datetime.now().strftime(one) for one in formats])


@cache
def _versions() -> list[Any]:
    return [sys.version_info[:2], *map(metadata.version, _LIBRARIES)]
