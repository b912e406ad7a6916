"""The driver's description of a LoRA adapter: its shape and its initial weights."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
from torch import Tensor

from framework.dotted import changed
from framework.errors import InputError, brief
from framework.models.sources import ModelSource, find_folder, find_policy, is_folder
from framework.settings.schema import LoraSettings, ModelSettings

log = logging.getLogger("windlass")

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
_DEFAULT_ALPHA = 32  # with one alpha for all ranks, one learning rate suits them all
_SHAPE = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
_SHAPE |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
# These keys are labels, dropout (which is always off), and options that are checked through the weights' names.
_WITHOUT_EFFECT = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
_WITHOUT_EFFECT |= {"lora_dropout", "megatron_core", "qalora_group_size", "modules_to_save"}
_PLAIN: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, "gaussian"]}


@dataclass(frozen=True)
class AdapterSpec:
    config: dict[str, Any]  # for peft's LoraConfig
    seed: int
    weights: dict[str, Tensor] = field(default_factory=dict)  # by the model's names; empty for a new adapter
    revision: str | None = None  # the Hub's commit of those weights

    def for_another_model(self) -> "AdapterSpec":
        """Return a new adapter of this rank and alpha on all linear layers, since a critic's names may differ."""
        size = {key: value for key, value in self.config.items() if key in ("r", "lora_alpha", "use_rslora")}
        return AdapterSpec(size | {"target_modules": "all-linear"}, self.seed)


def find_adapter(settings: LoraSettings, seed: int) -> AdapterSpec | None:
    if settings.path is None:
        targets = list(settings.target_modules or ["all-linear"])
        config: dict[str, Any] = {"r": settings.rank, "lora_alpha": settings.alpha or _DEFAULT_ALPHA}
        config |= {"target_modules": "all-linear" if targets == ["all-linear"] else targets}
        return AdapterSpec(config, seed) if settings.rank else None
    name = f"model.lora.path={settings.path}"
    folder, snapshot = find_folder("model.lora.path", settings.path, settings.revision, [CONFIG_FILE, WEIGHTS_FILE])
    with _reading(settings):
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
        weights = safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes())
    if not weights:
        raise InputError(f"{name} has no weights.")
    for key, value in config.items():
        if value and key not in _SHAPE | _WITHOUT_EFFECT and value not in _PLAIN.get(key, ()):
            raise InputError(f"{name} has {key}={value!r}, and only plain LoRA is supported. Merge it with peft first.")
    for ours, theirs in (("rank", "r"), ("alpha", "lora_alpha")):
        if getattr(settings, ours) and getattr(settings, ours) != config.get(theirs):
            raise InputError(f"{name} has {ours} {config.get(theirs)}. Leave model.lora.{ours} out.")
    shape = {key: value for key, value in config.items() if key in _SHAPE}
    named = {key.removeprefix(KEY_PREFIX): weight for key, weight in weights.items()}
    return AdapterSpec(shape, seed, named, snapshot.commit if snapshot else None)


def find_base(settings: ModelSettings, *, weights: bool = True) -> ModelSource:
    """Find the model that a run trains. Its default revision is the one that a stored adapter was trained on."""
    lora = settings.lora
    if lora.path is None or is_folder(str(settings.path)):
        return find_policy(settings, weights=weights)
    folder, _ = find_folder("model.lora.path", lora.path, lora.revision, [CONFIG_FILE])
    with _reading(lora):
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    name, revision = str(config.get("base_model_name_or_path")), str(config.get("revision") or "")
    if revision and settings.revision is None and name.lower() == str(settings.path).lower():
        settings = changed(settings, {"revision": revision})
    base = find_policy(settings, weights=weights)
    if revision not in ("", settings.revision or "main", base.revision):
        log.warning(
            "model.lora.path=%s was trained on %s at %s, and is loaded onto %s at %s.",
            *(lora.path, name, revision, base.name, base.revision),
        )
    return base


def adapters_template(settings: LoraSettings) -> str | None:
    """Return the chat template that was saved with the adapter as a value for `model.chat_template`, or None."""
    if settings.path is None:
        return None
    files = [CONFIG_FILE, "chat_template.jinja", "tokenizer_config.json"]
    folder, _ = find_folder("model.lora.path", settings.path, settings.revision, files)
    if (folder / "chat_template.jinja").is_file():
        return str(folder / "chat_template.jinja")
    try:
        template = json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template") or "none"
    except FileNotFoundError:
        return None
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"model.lora.path={settings.path}: cannot read its tokenizer. {brief(error)}") from None
    return template if isinstance(template, str) else None


@contextmanager
def _reading(settings: LoraSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"model.lora.path={settings.path} is not a peft adapter with {CONFIG_FILE} and {WEIGHTS_FILE}. "
            f"{brief(error)}"
        ) from None
