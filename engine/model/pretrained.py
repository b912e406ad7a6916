"""Reading and writing transformers' model folders."""

import copy
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GenericForSequenceClassification

from engine.model.rounding import rounded_without_bias
from engine.model.wrappers import Renaming
from engine.progress import note_progress
from framework.errors import InputError
from framework.models.sources import ModelSource

# Other programs need these files beside the weights, config and tokenizer, and a licence has to stay with the weights.
_SIDE_FILES = ("*processor*.json", "audio_tokenizer_config.json", "tokenizer.model", "LICENSE*", "NOTICE*")


class Pretrained:
    """A model's files. Weights that are stored as the model uses them are mapped, and read only when touched."""

    def __init__(self, source: ModelSource, *, classifier: bool = False, to_save: bool = False) -> None:
        """Open a model. A language model that is opened as a classifier gets a head with one label and zero weights.

        If a multimodal model's text model has a class of its own, the towers are read only when `to_save` is set.
        """
        self.source, self.renaming = source, Renaming()
        config = source.config()
        config.dtype = None  # use the stored dtype, so that nothing is converted
        if has_new_head := classifier and not source.is_classifier():
            config.num_labels = 1
        text_class = separate_text_class(config) if to_save and not classifier else None
        loader = transformers.AutoModelForImageTextToText if text_class else model_class(source, classifier)
        with source.reading("weights as a sequence classifier" if classifier else "weights as a causal language model"):
            self.stored, report = loader.from_pretrained(
                source.folder,
                config=config,
                dtype="auto",
                output_loading_info=True,
                trust_remote_code=source.trust_remote_code,
                use_kernels=False,  # these kernels would be code from the Hub
            )
        if has_new_head:
            for name, parameter in score_head(self.stored, source).named_parameters("score"):
                parameter.data.zero_()
                report["missing_keys"] = set(report["missing_keys"]) - {name}
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{source} lacks {len(missing)} of its weights, such as {missing[0]}. They would be random."
            )
        self._whole = self.stored
        if text_class is not None:
            self._share_with(text_class)

    def _share_with(self, text_class: Any) -> None:
        """Make `stored` the text model alone, as the run has it, sharing its parameters with the whole model."""
        with torch.device("meta"):
            self.stored = text_class._from_config(copy.deepcopy(self._whole.config.get_text_config()))
        self.renaming, tensors = Renaming.between(self.stored, self._whole), self._whole.state_dict(keep_vars=True)
        self.stored.load_state_dict({n: tensors[self.renaming(n)] for n in self.stored.state_dict()}, assign=True)

    def skeleton(self, dtype: torch.dtype) -> Any:
        """Build the model in `dtype` and in eval mode, with parameters on the meta device and buffers on the host."""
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
        """Return a copy that builds the same skeletons, but holds neither the weights nor their mapped files."""
        hollow = copy.copy(self)
        hollow.stored = hollow._whole = self.skeleton(dtype)
        return hollow

    def save_with(
        self, weights: Iterable[tuple[str, Tensor]], folder: Path, computed_in: torch.dtype, *, as_fp32: bool
    ) -> None:
        """Write the model with these fp32 weights, each in its dtype in the source, or in fp32 if `as_fp32` is set."""
        for name, weight in weights:
            parameter = self.stored.get_parameter(name)
            dtype = torch.float32 if as_fp32 else parameter.dtype
            if dtype in (torch.float32, computed_in):  # a plain cast gives exactly what the run computed with
                parameter.data = weight.to(dtype, copy=True).cpu()
            else:
                parameter.data = rounded_without_bias(name, weight, dtype).cpu()
            note_progress()
        model, copied = self._whole, [*_SIDE_FILES, *["*.py"] * self.source.trust_remote_code]
        for parameter in model.parameters() if as_fp32 else ():
            parameter.data = parameter.data.float()
        if model.can_generate():  # transformers refuses to save many generation configs that it loads
            copied.append("generation_config.json")
            model.generation_config = transformers.GenerationConfig(
                **{name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id")}
            )
        model.save_pretrained(folder, state_dict=model.state_dict() | self._unread_tensors())
        for file in (file for pattern in copied for file in self.source.folder.glob(pattern) if file.is_file()):
            shutil.copyfile(file, folder / file.name)

    def _unread_tensors(self) -> dict[str, Tensor]:
        """Return the stored tensors that transformers does not load, such as a multi-token prediction head."""
        model, files = self._whole, self.source.folder.glob("model*.safetensors")
        opened: list[Any] = [safetensors.safe_open(file, "pt") for file in files]
        file_of = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 (it cannot be iterated)
        ours = revert_weight_conversion(model, {name: part.to("meta") for name, part in model.state_dict().items()})
        tied = len(list(model.named_parameters(remove_duplicate=False))) - len(list(model.parameters()))
        if len(ours.keys() - file_of.keys()) > tied:  # there is a new head, or the files have names of an older style
            return {}
        return {name: file.get_tensor(name) for name, file in file_of.items() if name not in ours}


def separate_text_class(config: Any) -> Any:
    """Return the class of a multimodal model's text model alone, if that is what AutoModelForCausalLM loads."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_wrapper = (
        config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return causal if is_wrapper and causal and causal.config_class is type(config.get_text_config()) else None


def model_class(source: ModelSource, classifier: bool) -> Any:
    """Return the transformers class that loads the model.

    If its family has no classifier class, build one the way that transformers builds most of its own.
    """
    if not classifier:
        return source.language_model_class()
    config = source.config()
    has_own = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if has_own or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    with source.reading("config.json as a sequence classifier's"):
        causal = source.language_model_class()._model_mapping[type(config)]
    family = next(base for base in causal.__mro__[1:] if issubclass(base, transformers.PreTrainedModel))
    attributes = {"__module__": causal.__module__, "base_model_prefix": causal.base_model_prefix}
    name = f"{family.__name__.removesuffix('PreTrainedModel')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), attributes | {"config_class": type(config)})


def score_head(model: Any, source: ModelSource) -> torch.nn.Linear:
    if not isinstance(head := getattr(model, "score", None), torch.nn.Linear):
        raise InputError(f"{source} cannot be trained as a reward model: that takes a causal model with a score layer.")
    return head


def plain_attention(model: Any) -> str:
    """Return the attention implementation for the plain path. The model has to have its default one still."""
    config = model.config.get_text_config()
    has_softcap = getattr(config, "attn_logit_softcapping", None)  # transformers' SDPA may silently ignore soft-capping
    return "eager" if has_softcap else config._attn_implementation
