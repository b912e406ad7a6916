"""A LoRA adapter in a transformers model: peft's layers, their initial weights, merging and saving."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from engine.model.wrappers import Renaming, is_wrapper, path_of, unwrapped
from framework.errors import InputError, brief
from framework.models.adapters import KEY_PREFIX, WEIGHTS_FILE, AdapterSpec
from framework.models.sources import ModelSource

_SCORE_HEAD = "score.weight"


def plain_name(name: str) -> str:
    """Return a parameter's name in the model without peft's layers, or for an adapter weight, in the adapter's file."""
    return name.replace(".default.", ".") if is_adapter_weight(name) else name.replace(".base_layer.", ".")


def is_adapter_weight(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def _targets(model: Any, spec: AdapterSpec, head: Any) -> dict[str, list[str]]:
    """Return targets to use instead of "all-linear" in a model with fused experts, or else an empty dict.

    peft includes fused experts in "all-linear", and in any name that unfused experts' layers used to have.
    """
    has_experts = any(".experts." in name and weight.ndim == 3 for name, weight in model.named_parameters())
    if spec.config["target_modules"] != "all-linear" or not has_experts:
        return {}
    layers = {
        name.rpartition(".")[2]
        for name, layer in model.named_modules()
        if type(layer) is torch.nn.Linear and layer is not head
    }
    return {"target_modules": sorted(layers - {"gate", "gate_proj", "up_proj", "down_proj"})}


def _for_text_model(model: Any, spec: AdapterSpec) -> AdapterSpec:
    """Exclude a multimodal model's towers from a new adapter, or rename a stored one's weights to fit this model."""
    if not spec.weights:
        text = path_of(model, model.get_decoder()) if is_wrapper(model) else ""
        return replace(spec, config=spec.config | {"exclude_modules": rf"(?!{re.escape(text)}\.).*"}) if text else spec
    if any(unwrapped(name) != name for name, _ in model.named_modules()):
        return replace(spec, config=spec.config | _exact_targets(spec.config, spec.weights, str))
    if (weights := {unwrapped(name): weight for name, weight in spec.weights.items()}).keys() == spec.weights.keys():
        return spec
    return replace(spec, config=spec.config | _exact_targets(spec.config, weights, unwrapped), weights=weights)


def _exact_targets(config: Mapping[str, Any], weights: Iterable[str], rename: Callable[[str], str]) -> dict[str, Any]:
    """Return the entries of peft's config that target exactly these weights' layers, by their full names."""
    layers = sorted(name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight"))
    patterns = {
        key: {rename(name): value for name, value in (config.get(key) or {}).items()}
        for key in ("rank_pattern", "alpha_pattern")
    }
    return {
        "target_modules": layers,
        "exclude_modules": None,
        "layers_to_transform": None,
        "layers_pattern": None,
    } | patterns


def _forward_rounding_once(layer: Any, inputs: Tensor) -> Tensor:
    """Compute what peft's layer does, but add the adapter's output inside the matrix product, which sums in fp32.

    peft adds it to a result that is already rounded to bf16, so any change under half a bf16 step is lost. Early in
    training, the actor would then show only a fraction of the effect that the adapter has in the sampler and the
    export.
    """
    base, rows = layer.base_layer, inputs.reshape(-1, inputs.shape[-1])
    part = layer.lora_B["default"](layer.lora_A["default"](rows) * layer.scaling["default"])
    outputs = torch.addmm(part, rows, base.weight if layer.fan_in_fan_out else base.weight.T)
    return (outputs if base.bias is None else outputs + base.bias).view(*inputs.shape[:-1], part.shape[-1])


class Adapter:
    """Puts peft's layers into a model whose parameters are on the meta device."""

    def __init__(self, model: Any, spec: AdapterSpec) -> None:
        import peft  # importing it takes a second, so runs without LoRA skip it

        spec = _for_text_model(model, spec)
        self._spec, self._has_head, self._is_in_wrapper = spec, hasattr(model, "score"), is_wrapper(model)
        task = "SEQ_CLS" if self._has_head else "CAUSAL_LM"
        head = model.get_output_embeddings() or getattr(model, "score", None)
        try:
            self._config = peft.LoraConfig(**spec.config | _targets(model, spec, head), task_type=task)
            with warnings.catch_warnings(), torch.device("meta"):
                warnings.simplefilter("ignore")  # about GPT-2's transposed weights, which peft then handles
                peft.inject_adapter_in_model(self._config, model)
        except (ValueError, TypeError) as error:
            raise InputError(f"model.lora: peft cannot adapt the model. {brief(error)}") from None
        model.eval()
        self._layers = {}
        for name, layer in model.named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                if type(layer) is not peft.tuners.lora.Linear or layer.base_layer is head:
                    raise InputError(
                        f"model.lora: {name} is not a linear layer in a block. Leave it out of the targets."
                    )
                self._layers[name] = layer
                if type(layer.base_layer) in (torch.nn.Linear, Conv1D):  # a subclass may compute something else
                    layer.forward = MethodType(_forward_rounding_once, layer)
        names = [name for name, _ in model.named_modules()]
        for target in [] if spec.weights or isinstance(given := spec.config["target_modules"], str) else given:
            if not any(name == target or name.endswith(f".{target}") for name in names):
                raise InputError(f"model.lora.target_modules: the model has no layer called {target}.")

    @property
    def adapted_weights(self) -> list[str]:
        return [f"{name}.weight" for name in self._layers]

    def initial_weights(self) -> dict[str, Tensor]:
        """Return the adapter's initial weights by plain name.

        A new adapter is initialised as in peft, identically on every rank.
        """
        generator, weights = torch.Generator().manual_seed(self._spec.seed), {}
        for name, layer in self._layers.items():
            down, up = layer.lora_A["default"], layer.lora_B["default"]
            bound = down.in_features**-0.5
            weights[f"{name}.lora_A.weight"] = torch.empty(down.weight.shape).uniform_(
                -bound, bound, generator=generator
            )
            weights[f"{name}.lora_B.weight"] = torch.zeros(up.weight.shape)
        if not (given := self._spec.weights):
            return weights
        for name in sorted((given.keys() | weights.keys()) - ({_SCORE_HEAD} if self._has_head else set())):
            theirs, ours = (list(found[name].shape) if name in found else "nothing" for found in (given, weights))
            if theirs != ours:
                raise InputError(f"model.lora.path does not fit the model: for {name} it has {theirs}, not {ours}.")
        return given

    def changes(self, name: str) -> bool:
        return name.endswith(".weight") and name.removesuffix(".weight") in self._layers

    def merged(self, name: str, base: Tensor, weight_of: Callable[[str], Tensor]) -> Tensor:
        """Return the named weight in fp32, with the adapter's update merged in if its layer has one."""
        if not self.changes(name):
            return base.float()
        layer = self._layers[prefix := name.removesuffix(".weight")]
        up, down = (weight_of(f"{prefix}.lora_{part}.weight").float() for part in "BA")
        factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        return base.to(torch.float32, copy=True).addmm_(*factors, alpha=layer.scaling["default"])

    def save(self, weights: Mapping[str, Tensor], folder: Path, base: ModelSource, renaming: Renaming) -> None:
        """Write the adapter so that `PeftModel.from_pretrained` loads it onto the base, in the base's own class."""
        config, weights = copy.copy(self._config), {renaming(name): weight for name, weight in weights.items()}
        if self._is_in_wrapper or renaming.prefixes:
            vars(config).update(_exact_targets(self._spec.config, weights, renaming))
        config.base_model_name_or_path = base.name if base.revision else str(base.folder)
        config.revision, config.inference_mode = base.revision, True
        config.modules_to_save = ["score"] if self._has_head else None
        config.save_pretrained(str(folder))
        named = {KEY_PREFIX + name: weight.contiguous() for name, weight in weights.items()}
        safetensors.torch.save_file(named, folder / WEIGHTS_FILE, metadata={"format": "pt"})
