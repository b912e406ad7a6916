"""Finding a model, and what the driver can learn about it without loading weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from framework.errors import InputError, brief

log = logging.getLogger("windlass")

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference


def quiet_transformers() -> None:
    """Its load reports and progress bars would be printed once per rank and role. We check what they say ourselves."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class ModelSource:
    key: str  # the setting that named it, for messages
    name: str
    folder: Path
    trust_remote_code: bool = False

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Report a failure to read the user's files as the user's input, with the library's reason."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # tokenizers and safetensors raise the base class
            if "trust_remote_code" in str(error):
                raise InputError(f"{self} needs its own code. To run that, set model.trust_remote_code=true.") from None
            raise InputError(f"{self}: cannot load its {part}. {brief(error)}") from None

    def config(self) -> Any:
        with self.reading("config.json"):
            return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # without files, transformers makes an empty one
            raise InputError(f"{self} has no tokenizer files.")
        return tokenizer

    def context_tokens(self) -> int | None:
        return getattr(self.config().get_text_config(), "max_position_embeddings", None)

    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config().architectures or [])

    def end_ids(self, tokenizer: Any) -> frozenset[int]:
        """Every token that the config, the generation config or the tokenizer calls the end."""
        config = self.config()
        holders = [tokenizer, config, config.get_text_config()]
        if (self.folder / "generation_config.json").is_file():
            with self.reading("generation_config.json"):
                holders.append(transformers.GenerationConfig.from_pretrained(self.folder))
        found = [ids for holder in holders if (ids := getattr(holder, "eos_token_id", None)) is not None]
        return frozenset(token for ids in found for token in (ids if isinstance(ids, list) else [ids]))


def find_model(key: str, name: str, trust_remote_code: bool = False) -> ModelSource:
    """A folder as it is; a Hub name downloaded once, here, so that workers need no network."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"{key}={name} is not a folder.")
        folder = _download(key, name, trust_remote_code)
    source = ModelSource(key, name, folder.absolute(), trust_remote_code)
    if not (folder / "config.json").is_file():
        raise InputError(f"{source} has no config.json, so it is not a transformers model.")
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(f"{source} has no weights ({' or '.join(_WEIGHT_FILES)}).")
    if getattr(source.config(), "quantization_config", None):
        raise InputError(f"{source} is quantised. Use the model's unquantised weights.")
    return source


def _download(key: str, name: str, with_code: bool) -> Path:
    log.info("Getting %s from the Hub or its cache.", name)
    for weights in _WEIGHT_FILES:
        patterns = [*_SMALL_FILES, weights, *(["*.py"] if with_code else [])]
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the Hub client's, its HTTP library's or the file system's
            raise InputError(f"{key}={name} is not a folder, and the Hub did not give it. {brief(error)}") from None
        if any(folder.glob(weights)):
            break
    return folder
