"""Refusing a quantised model, and saying how to get weights that can be trained.

Dequantising at each start would give every rank a private copy of the whole model in host memory, where ranks otherwise
share the mapped files. vLLM would also read the folder as quantised. So the user does it once.
"""

from typing import TYPE_CHECKING

from framework.errors import InputError

if TYPE_CHECKING:
    from framework.models.sources import ModelSource

_DEQUANTISED_BY = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_PROGRAM = """
import transformers
name, revision, folder = {name!r}, {revision!r}, "dequantised"
options = {{"revision": revision, "quantization_config": transformers.{config}(dequantize=True)}}
transformers.{loader}.from_pretrained(name, **options).save_pretrained(folder{saving})
transformers.{reader}.from_pretrained(name, revision=revision).save_pretrained(folder)"""


def require_unquantised(source: "ModelSource") -> None:
    """Raise an error if the model is quantised.

    Like transformers, this also checks a multimodal model's text config.
    """
    config = source.config()
    text = config.get_text_config()
    if not (found := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)):
        return
    method = found.get("quant_method") if isinstance(found, dict) else None
    problem = f"{source} is quantised{f' ({method})' if method else ''}, and such weights cannot be trained."
    if str(method) not in _DEQUANTISED_BY:
        raise InputError(f"{problem} Use the model's unquantised weights.")
    loader = "AutoModelForCausalLM" if text is config else "AutoModelForImageTextToText"
    program = _PROGRAM.format(
        name=source.name if source.revision else str(source.folder),
        revision=source.revision,
        config=_DEQUANTISED_BY[str(method)],
        loader="AutoModelForSequenceClassification" if source.is_classifier() else loader,
        # Otherwise transformers 5.17 saves the experts under wrong names. MXFP4 has the same names in both formats.
        saving=", save_original_format=False" if method == "mxfp4" else "",
        reader="AutoProcessor" if any(source.folder.glob("*processor*.json")) else "AutoTokenizer",
    )
    raise InputError(
        f"{problem} Run this Python once, on a machine with 2 bytes of memory per parameter, and then set "
        f"{source.key}=dequantised:\n{program}"
    )
