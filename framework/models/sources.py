"""Finding a model, and what the driver can learn about it without loading weights."""

import hashlib
import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from framework.errors import InputError, brief
from framework.models.hub_files import Snapshot, revision_key
from framework.models.quantised import require_unquantised
from framework.settings.schema import ModelSettings

log = logging.getLogger("windlass")

PROCESSORS_TEMPLATE = "chat_template.json"  # where older multimodal models keep their chat template
_SMALL_FILES = ["config.json", "*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # spread over a file, since a merged adapter changes only some layers


def quiet_transformers() -> None:
    """Silence the load reports and progress bars of transformers, which would appear once per rank and role.

    Windlass checks the contents of those reports itself.
    """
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
    max_position_embeddings: int | None = None  # overrides the config's value

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    def on_this_node(self) -> "ModelSource":
        """Locate the driver's model from a worker: at the same path, in its working directory, or on the Hub."""
        for folder in (self.folder, Path(self.name).expanduser().absolute()):
            if _fingerprint(folder) == self.fingerprint:
                return replace(self, folder=folder)
        state = "holds other files" if self.folder.is_dir() else "does not exist"
        problem = f"{self}: on node {socket.gethostname()}, {self.folder} {state}."
        if self.revision is None:
            raise InputError(f"{problem} Put the model on a file system that all nodes share.")
        try:
            fetched = find_model(self.key, self.name, self.trust_remote_code, revision=self.revision)
            return replace(self, folder=fetched.folder)
        except InputError as error:
            raise InputError(
                f"{problem} Set HF_HOME to a folder that all nodes share, and run the `prepare` command. "
                "For a gated or private model, you can instead start each node's Ray with HF_TOKEN set: the driver's "
                f"token is not sent to the workers. {error}"
            ) from None

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Turn a failure to read the model's files into an InputError that gives the library's reason."""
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
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        if self.max_position_embeddings is not None:
            config.get_text_config().max_position_embeddings = self.max_position_embeddings
        return config

    def tokenizer(self) -> Any:
        with self.reading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # without files, transformers makes an empty tokenizer
            raise InputError(f"{self} has no tokenizer files.")
        if tokenizer.chat_template is None and (file := self.folder / PROCESSORS_TEMPLATE).is_file():
            with self.reading(file.name):
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        return tokenizer

    def context_tokens(self) -> int | None:
        """Return the longest sequence length whose log-probs don't depend on the rest of the batch, or None."""
        config = self.config().get_text_config()
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        # LongRoPE changes the frequencies of a whole batch as soon as one position in it passes the original context.
        rope = getattr(config, "rope_parameters", None) or {}
        for kind in (rope, *rope.values()):  # the parameters may be given per type of layer
            if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
                limits.append(kind.get("original_max_position_embeddings"))
        return min((limit for limit in limits if limit and limit > 0), default=None)

    def vocabulary_size(self) -> int:
        return self.config().get_text_config().vocab_size

    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config().architectures or [])

    def language_model_class(self) -> Any:
        """Return the Auto class that loads the model with its output head.

        Many multimodal models have no causal LM class.
        """
        config = self.config()
        own = getattr(config, "auto_map", ())
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own:
            return transformers.AutoModelForCausalLM
        is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if (is_wrapper or "AutoModelForImageTextToText" in own) and not config.is_encoder_decoder:
            return transformers.AutoModelForImageTextToText
        raise InputError(
            f"{self} is a {config.model_type} model, which transformers cannot load as a causal language model. "
            "Give a decoder-only model, with or without a vision tower."
        )

    def end_ids(self, tokenizer: Any) -> frozenset[int]:
        """Return every EOS token id in the config, the generation config and the tokenizer."""
        config = self.config()
        holders = [tokenizer, config, config.get_text_config()]
        if (self.folder / "generation_config.json").is_file():
            with self.reading("generation_config.json"):
                holders.append(transformers.GenerationConfig.from_pretrained(self.folder))
        found = [ids for holder in holders if (ids := getattr(holder, "eos_token_id", None)) is not None]
        return frozenset(token for ids in found for token in (ids if isinstance(ids, list) else [ids]))


def find_policy(settings: ModelSettings, *, weights: bool = True) -> ModelSource:
    """Find the model that a run trains."""
    source = find_model(
        "model.path", str(settings.path), settings.trust_remote_code, revision=settings.revision, weights=weights
    )
    if not source.is_classifier():
        source.language_model_class()  # refuses an unsupported model before workers start
    if (positions := settings.max_position_embeddings) is None:
        return source
    if not getattr(source.config().get_text_config(), "rope_parameters", None):
        raise InputError(
            f"{source} has no rotary positions, so its context is fixed. Leave model.max_position_embeddings out."
        )
    return replace(source, max_position_embeddings=positions)


def find_model(
    key: str, name: str, trust_remote_code: bool = False, *, revision: str | None = None, weights: bool = True
) -> ModelSource:
    """Find a model in a folder or on the Hub.

    A Hub model is downloaded once, here, so that workers which share the cache need no network.
    """
    folder, snapshot = find_folder(key, name, revision, _small_files(trust_remote_code))
    commit = snapshot.commit if snapshot else None
    source = ModelSource(key, name, folder.absolute(), trust_remote_code, commit, "")
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(f"{source} is an adapter. Give it as model.lora.path, with its base as model.path.")
        hint = f" Did you mean {name.rstrip('/')}/model?" if (folder / "model" / "config.json").is_file() else ""
        raise InputError(f"{source} has no config.json, so it is not a transformers model.{hint}")
    require_unquantised(source)
    if weights:  # fetched last, since they may be hundreds of gigabytes
        _require_weights(source, snapshot)
    return replace(source, fingerprint=_fingerprint(folder))


def find_folder(key: str, name: str, revision: str | None, files: list[str]) -> tuple[Path, Snapshot | None]:
    """Return a local folder, or download these files of a Hub repository and return their folder and snapshot.

    The first of the files has to exist in the repository.
    """
    if is_folder(name):
        if revision is not None:
            setting = revision_key(key)
            raise InputError(f"{setting} is for a Hub name, and {key}={name} is a folder. Set {setting}=null.")
        return Path(name).expanduser(), None
    if Path(name).expanduser().exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"{key}={name} is not a folder.")
    log.info("Getting %s%s from the Hub or its cache.", name, f" at {revision}" if revision else "")
    snapshot = Snapshot(key, name, revision, files[0])
    snapshot.fetch(files)
    return snapshot.folder, snapshot


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _fingerprint(folder: Path) -> str:
    """Return a hash of the sizes and sampled bytes of the config and weights, to tell models apart cheaply.

    Checkpoints store this hash, so the way that it is computed must not change.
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


def _small_files(with_code: bool) -> list[str]:
    return [*_SMALL_FILES, *(["*.py"] if with_code else [])]


def _require_weights(source: ModelSource, snapshot: Snapshot | None) -> None:
    """Fetch the weights if they are on the Hub, and check that they are complete.

    An interrupted download or copy may have left only some of the files.
    """
    why = snapshot.unlisted if snapshot else ""
    for pattern in _WEIGHT_FILES:
        if snapshot is not None:
            snapshot.fetch([pattern])
        if any(source.folder.glob(pattern)):
            break
    else:
        raise InputError(f"{source} has no weights ({' or '.join(_WEIGHT_FILES)}).{why}")
    whole = source.folder / pattern.replace("*", "")
    if not whole.exists() and (index := source.folder / f"{whole.name}.index.json").exists():
        with source.reading(index.name):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        if missing := sorted(name for name in names if not (source.folder / name).exists()):
            raise InputError(f"{source} lacks {len(missing)} of its weights' files, such as {missing[0]}.{why}")
