"""Finding a model, and what the driver can learn about it without loading weights."""

import hashlib
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from framework.errors import InputError, brief

log = logging.getLogger("windlass")

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # from all over a file, since a merged adapter changes only some layers


def quiet_transformers() -> None:
    """Its load reports and progress bars would be printed once per rank and role. We check what they say ourselves."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class ModelSource:
    key: str  # the setting that named it, for messages
    name: str
    folder: Path
    trust_remote_code: bool
    revision: str | None  # the Hub's commit; None for a folder
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    def on_this_node(self) -> "ModelSource":
        """The driver's model as a worker reaches it: at the same path, in its working directory, or from the Hub."""
        for folder in (self.folder, Path(self.name).expanduser().absolute()):
            if _fingerprint(folder) == self.fingerprint:
                return replace(self, folder=folder)
        state = "holds other files" if self.folder.is_dir() else "does not exist"
        problem = f"{self}: on node {socket.gethostname()}, {self.folder} {state}."
        if self.revision is None:
            raise InputError(f"{problem} Put the model on a file system that all nodes share.")
        try:
            return replace(self, folder=_download(self.key, self.name, self.trust_remote_code, self.revision))
        except InputError as error:
            raise InputError(
                f"{problem} Set HF_HOME to a folder that all nodes share, and run the `prepare` command. "
                "For a gated or private model, you can instead start each node's Ray with HF_TOKEN set: the driver's "
                f"token is not sent to the workers. {error}"
            ) from None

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
        """The longest sequence whose log-probs don't depend on what else is in its batch."""
        config = self.config().get_text_config()
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        # LongRoPE changes the frequencies of a whole batch as soon as one position in it passes the original context.
        rope = getattr(config, "rope_parameters", None) or {}
        for kind in (rope, *rope.values()):  # it may be given per type of layer
            if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
                limits.append(kind.get("original_max_position_embeddings"))
        return min((limit for limit in limits if limit and limit > 0), default=None)

    def vocabulary_size(self) -> int:
        return self.config().get_text_config().vocab_size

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


def find_model(
    key: str, name: str, trust_remote_code: bool = False, *, revision: str | None = None, weights: bool = True
) -> ModelSource:
    """A folder as it is; a Hub name downloaded once, here, so that workers which share the cache need no network."""
    folder, revision = _local_folder(key, name), None
    if folder is None:
        folder = _download(key, name, trust_remote_code, weights=weights)
        revision = folder.name
    source = ModelSource(key, name, folder.absolute(), trust_remote_code, revision, _fingerprint(folder))
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(f"{source} is an adapter. Give it as model.lora.path, with its base as model.path.")
        hint = f" Did you mean {name.rstrip('/')}/model?" if (folder / "model" / "config.json").is_file() else ""
        raise InputError(f"{source} has no config.json, so it is not a transformers model.{hint}")
    if weights and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise InputError(f"{source} has no weights ({' or '.join(_WEIGHT_FILES)}).")
    if getattr(source.config(), "quantization_config", None):
        raise InputError(f"{source} is quantised. Use the model's unquantised weights.")
    return source


def find_folder(key: str, name: str, files: list[str]) -> Path:
    """A folder as it is, or these files of a Hub name."""
    return _local_folder(key, name) or _snapshot(key, name, files, None)


def _local_folder(key: str, name: str) -> Path | None:
    """None for what can only be a Hub name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}={name} is not a folder.")
    log.info("Getting %s from the Hub or its cache.", name)
    return None


def _fingerprint(folder: Path) -> str:
    """Tells two models apart without reading them whole: by the size and by samples of the config and weights.

    Checkpoints store it, so the way that it is made must not change.
    """
    digest = hashlib.sha256()
    weights = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])
    for file in [*folder.glob("config.json"), *weights]:
        try:
            with file.open("rb") as stream:
                digest.update(f"{file.name} {(size := file.stat().st_size)}".encode())
                for place in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, place))
        except OSError as error:
            raise InputError(f"On node {socket.gethostname()}, {file} cannot be read. {brief(error)}") from None
    return digest.hexdigest()


def _download(key: str, name: str, with_code: bool, revision: str | None = None, *, weights: bool = True) -> Path:
    patterns = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
    if not weights:
        return _snapshot(key, name, patterns, revision)
    for pattern in _WEIGHT_FILES:
        if any((folder := _snapshot(key, name, [*patterns, pattern], revision)).glob(pattern)):
            break
    return folder


def _snapshot(key: str, name: str, patterns: list[str], revision: str | None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except Exception as error:  # the Hub client's, its HTTP library's or the file system's
        raise InputError(f"{key}={name} is not a folder, and the Hub did not give it. {brief(error)}") from None
    return Path(folder)
