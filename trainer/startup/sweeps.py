"""Giving each job of a `--multirun` sweep a run directory of its own."""

import hashlib
import re
import secrets
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from framework.errors import InputError, brief
from framework.settings.checks import refuse_url
from trainer.overrides import masked_override

_LONGEST_NAME = 120
_SALT_FILE = ".sweep_salt"
_HASH_ROUNDS = 100_000
_PER_JOB = re.compile(r"\$\{hydra:(job\.(num|id|override_dirname)|runtime\.output_dir|sweep\.subdir)\}")


def job_directory(config: DictConfig, hydra: Any, overrides: Sequence[str]) -> str:
    """Return the job's run.dir. `hydra` is the job's own `hydra` group, and `overrides` are the whole sweep's."""
    of_sweep = [*(f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()), *overrides]
    parsed = OverridesParser.create().parse_overrides(of_sweep)
    swept = {one.get_key_element().lstrip("+") for one in parsed if one.is_sweep_override()} - {"run.dir"}
    own = {key: text for text in hydra.overrides.task if (key := text.partition("=")[0].lstrip("+")) in swept}
    if config.run.dir is not None:
        written = str(OmegaConf.to_container(config.run)["dir"])  # type: ignore[call-overload,index]
        if _PER_JOB.search(written) or all(f"${{{key}}}" in written for key in own):
            return config.run.dir
    refuse_url("run.dir", str(config.run.dir))
    parent = Path(hydra.sweep.dir if config.run.dir is None else str(config.run.dir))
    if hydra.sweep.subdir != ".":
        return str(parent / str(hydra.sweep.subdir))
    return str(parent / (_name({key: _value(text, parent) for key, text in own.items()}) or str(hydra.job.num)))


def _value(override: str, parent: Path) -> str:
    """Return an override's value, or a salted digest of it if it holds a secret.

    Trackers get the folder's name, but never the salt.
    """
    value, file = override.partition("=")[2], parent.expanduser() / _SALT_FILE
    if masked_override(override) == override:
        return value
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            file.write_text(secrets.token_hex())
        return hashlib.pbkdf2_hmac("sha256", ascii(value).encode(), file.read_bytes(), _HASH_ROUNDS, 6).hex()
    except OSError as error:
        raise InputError(f"run.dir={parent}: cannot write there. {brief(error)}") from None


def _name(values: Mapping[str, str]) -> str:
    """Name a job's folder by its values, so that it resumes its own run if the sweep is reordered or extended.

    The name has none of the characters that an override would have to quote.
    """
    exact = "_".join(f"{key}-{value}" for key, value in sorted(values.items()))
    name = re.sub(r"[^A-Za-z0-9_.+-]+", "_", exact)[:_LONGEST_NAME]
    return name if name == exact else f"{name}_{zlib.crc32(ascii(exact).encode()):08x}"
