"""Reading and writing transformers' model folders."""

import copy
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification

from engine.progress import note_progress
from engine.rounding import rounded_without_bias
from framework.errors import InputError
from framework.sources import ModelSource


class Pretrained:
    """A model's files. Weights that are stored as the model uses them are mapped, and read only when touched."""

    def __init__(self, source: ModelSource, *, classifier: bool = False) -> None:
        """A language model that is read as a classifier gets one label, whose weights are 0."""
        self.source = source
        config = source.config()
        config.dtype = None  # take the weights' own, so that nothing is converted
        if has_new_head := classifier and not source.is_classifier():
            config.num_labels = 1
        with source.reading("weights as a sequence classifier" if classifier else "weights as a causal language model"):
            loader = classifier_class(config) if classifier else transformers.AutoModelForCausalLM
            self.stored, report = loader.from_pretrained(
                source.folder,
                config=config,
                dtype="auto",
                output_loading_info=True,
                trust_remote_code=source.trust_remote_code,
                use_kernels=False,  # they are code from the Hub
            )
        if has_new_head:
            for name, parameter in score_head(self.stored, source).named_parameters("score"):
                parameter.data.zero_()
                report["missing_keys"] = set(report["missing_keys"]) - {name}
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{source} lacks {len(missing)} of its weights, such as {missing[0]}. They would be random."
            )

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model as if loaded in `dtype`, without dropout: parameters on the meta device, buffers on the host."""
        with torch.device("meta"):
            model = type(self.stored)._from_config(copy.deepcopy(self.stored.config), dtype=dtype)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        # Buffers that aren't in the files are computed anew, because `stored` has rounded them to the files' dtype.
        model.initialize_weights()
        in_files = self.stored.state_dict()
        for name, buffer in model.named_buffers():
            if name in in_files:
                buffer.copy_(in_files[name])
        return model.eval()

    def hollow(self, dtype: torch.dtype) -> "Pretrained":
        """One that gives the same skeletons, and holds neither the weights nor their files."""
        hollow = copy.copy(self)
        hollow.stored = self.skeleton(dtype)
        return hollow

    def save_with(
        self, weights: Iterable[tuple[str, Tensor]], folder: Path, computed_in: torch.dtype, *, as_fp32: bool
    ) -> None:
        """Write the model with these fp32 parameters, each in the dtype that the source has it in, or as it is."""
        for name, weight in weights:
            parameter = self.stored.get_parameter(name)
            dtype = torch.float32 if as_fp32 else parameter.dtype
            if dtype in (torch.float32, computed_in):  # just what the run computed with
                parameter.data = weight.to(dtype, copy=True).cpu()
            else:
                parameter.data = rounded_without_bias(name, weight, dtype).cpu()
            note_progress()
        for parameter in self.stored.parameters() if as_fp32 else ():
            parameter.data = parameter.data.float()
        if not self.stored.can_generate():
            self.stored.save_pretrained(folder)
            return
        # transformers refuses to save many generation configs that it loads, so that file is copied.
        self.stored.generation_config = transformers.GenerationConfig(
            **{name: getattr(self.stored.generation_config, name) for name in ("bos_token_id", "eos_token_id")}
        )
        self.stored.save_pretrained(folder)
        if (generation := self.source.folder / "generation_config.json").is_file():
            shutil.copyfile(generation, folder / generation.name)


def classifier_class(config: Any) -> Any:
    """transformers' own, or where it has none for this family, one made the way that it makes most."""
    has_own = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if has_own or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    family = next(base for base in causal.__mro__[1:] if issubclass(base, transformers.PreTrainedModel))
    attributes = {"__module__": causal.__module__, "base_model_prefix": causal.base_model_prefix}
    name = f"{family.__name__.removesuffix('PreTrainedModel')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), attributes | {"config_class": type(config)})


def score_head(model: Any, source: ModelSource) -> torch.nn.Linear:
    if not isinstance(head := getattr(model, "score", None), torch.nn.Linear):
        raise InputError(f"{source} cannot be trained as a reward model: that takes a causal model with a score layer.")
    return head


def plain_attention(model: Any) -> str:
    """The implementation for the plain path, of a model that still has its default."""
    config = model.config.get_text_config()
    has_softcap = getattr(config, "attn_logit_softcapping", None)  # which transformers' SDPA may drop silently
    return "eager" if has_softcap else config._attn_implementation
