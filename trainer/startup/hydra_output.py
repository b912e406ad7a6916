"""Masking the secrets in overrides, and in what Hydra itself prints and writes."""

import atexit
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from framework.masking import masked, scrubbed
from trainer.monitor.display import shown
from trainer.overrides import masked_override

MASKING_OVERRIDE = f"++hydra.callbacks.masking._target_={__name__}.MaskFiles"


def _with_masked_overrides(tree: Any) -> Any:
    """Mask the overrides that Hydra records in lists, and joined by commas as `override_dirname`."""
    if isinstance(tree, dict):
        return {name: _with_masked_overrides(value) for name, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_with_masked_overrides, tree))
    if isinstance(tree, str) and re.match(r"[+~]*[\w./@-]+=", tree):
        return ",".join(map(masked_override, re.split(r",(?=[+~]*[\w./@-]+=)", tree)))
    return tree


def _masked_yaml(text: str, package: str = "") -> str:
    tree = yaml.safe_load(text)
    clean = _with_masked_overrides(masked(tree, package))
    if clean == tree:
        return text
    header = "".join(re.findall(r"\A# @package.*\n", text))
    return header + (OmegaConf.to_yaml(clean) if isinstance(clean, dict | list) else f"{clean}\n")


@contextmanager
def masked_printing(*, is_yaml: bool = False, package: str = "") -> Iterator[None]:
    """Capture what Hydra prints about its flags or the config, and print it without secrets or escape characters."""
    try:
        with redirect_stdout(output := io.StringIO()), redirect_stderr(errors := io.StringIO()):
            yield
    finally:
        text = output.getvalue()
        with suppress(yaml.YAMLError):  # a single string value need not be valid YAML
            text = _masked_yaml(text, package) if is_yaml else text
        print(shown(text), end="")
        print(shown(errors.getvalue()), end="", file=sys.stderr)


class MaskFiles(Callback):
    """Masks the secrets in the files that Hydra saves.

    Hydra has no hook before it saves them, so they are rewritten as soon as a job starts.
    """

    def __init__(self) -> None:
        self._files: list[Path] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._files.append(Path(config.hydra.sweep.dir, "multirun.yaml").absolute())
        atexit.register(self._rewrite)  # for a sweep that is refused before its first job

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if (subdir := config.hydra.output_subdir) is not None:
            folder = Path(config.hydra.runtime.output_dir, subdir)
            self._files += [folder / f"{name}.yaml" for name in ("config", "hydra", "overrides")]
        self._rewrite()

    def _rewrite(self) -> None:
        while self._files:
            if (file := self._files.pop()).exists():
                file.write_text(scrubbed(_masked_yaml(file.read_text("utf-8"))), "utf-8")
