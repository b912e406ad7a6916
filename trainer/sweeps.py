"""Giving each job of a `--multirun` sweep a run directory of its own."""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from framework.masking import MASK
from trainer.hydra_output import masked_override

_LONGEST_NAME = 120


def job_directory(config: DictConfig, hydra: Any, overrides: Sequence[str]) -> str:
    """Return the job's run.dir. `hydra` is the job's own `hydra` group, and `overrides` are the whole sweep's."""
    of_sweep = [*(f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()), *overrides]
    swept = {o.key_or_group for o in OverridesParser.create().parse_overrides(of_sweep) if o.is_sweep_override()}
    values = {
        key.lstrip("+"): value for key, _, value in (masked_override(t).partition("=") for t in hydra.overrides.task)
    }
    values = {key: value for key, value in values.items() if key in swept - {"run.dir"}}
    name = hydra.sweep.subdir if hydra.sweep.subdir != "." else _name(values, hydra.job.num)
    if config.run.dir is None:
        return str(Path(hydra.sweep.dir, str(name)))
    written = str(OmegaConf.to_container(config.run)["dir"])  # type: ignore[call-overload,index]
    is_per_job = re.search(r"\$\{hydra:(job\.(num|id|override_dirname)|runtime\.output_dir|sweep\.subdir)\}", written)
    if is_per_job or all(f"${{{key}}}" in written for key in values):
        return config.run.dir
    return str(Path(str(config.run.dir), str(name)))


def _name(values: Mapping[str, str], number: int) -> str:
    """By the job's values, so that it resumes its own run however the sweep is reordered or extended.

    The name has none of the characters that an override would have to quote.
    """
    if not values or MASK in values.values():
        return str(number)
    exact = "_".join(f"{key}-{value}" for key, value in sorted(values.items()))
    name = re.sub(r"[^A-Za-z0-9_.+-]+", "_", exact)[:_LONGEST_NAME]
    return name if name == exact else f"{name}_{zlib.crc32(ascii(exact).encode()):08x}"
