"""Writing what a run trained, with all that the next stage needs to know of it: at its end, or from a checkpoint."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from engine.model.export import Destination, write_model
from engine.model.lora import Adapter
from engine.model.pretrained import Pretrained
from engine.training.shards import saved_weights
from framework.data.chat.render import Chat
from framework.dotted import changed
from framework.errors import InputError, brief
from framework.models.adapters import AdapterSpec
from framework.models.remote_code import has_run_before
from framework.models.sources import PROCESSORS_TEMPLATE, ModelSource, find_folder, find_policy, quiet_transformers
from framework.rewards.classifier import ScoreScale, describe_reward_model, template_kwargs
from framework.settings.checks import refuse_url
from framework.settings.schema import Settings
from trainer.monitor.display import Display
from trainer.recipes.interface import Recipe
from trainer.session import Session
from trainer.startup.compose import restored
from trainer.startup.revisions import revision_hint, with_stored_models
from trainer.store.checkpoints import Checkpoint, find_checkpoint
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")

_TRUST = "model.trust_remote_code=true"


def export_run(session: Session, actor: ModelRole, recipe: Recipe, step: int) -> None:
    session.directory.make_room_for_export(step)
    write_export(session, actor, recipe, session.directory.path)
    _announce(session.directory.path, session.settings)


def write_export(session: Session, actor: ModelRole, recipe: Recipe, parent: Path) -> None:
    """Write `model`, and with LoRA `adapter`, into this folder. Training can go on afterwards."""
    settings, inputs = session.settings, session.inputs
    scale = recipe.score_scale()
    with _destination(parent, settings) as destination:
        actor.export(destination)
        _describe(destination, settings, inputs.policy, inputs.tokenizer, inputs.end_ids, scale)


def export_checkpoint(arguments: Sequence[str]) -> None:
    """Run the `export` command, which writes a checkpoint's model to a folder."""
    if len(arguments) < 2 or any(text.startswith(("-", "model.")) for text in arguments[:2]):
        raise InputError(
            "Usage: export CHECKPOINT FOLDER [model.export_dtype=fp32] [model.path=...] [model.revision=...] "
            f"[{_TRUST}]"
        )
    refuse_url("The checkpoint", arguments[0])
    refuse_url("The folder", arguments[1])
    quiet_transformers()
    with Display().open():
        checkpoint, folder = find_checkpoint("", arguments[0]), Path(arguments[1]).expanduser().absolute()
        state = checkpoint.state
        overrides = [text for text in arguments[2:] if text.lower() != _TRUST]
        settings = restored(state.settings, overrides)
        if taken := [name for name in ("model", "adapter") if (folder / name).exists()]:
            raise InputError(f"{folder} already holds {taken[0]}, which would be lost. Name another folder.")
        policy = _starting_model(checkpoint, settings, is_trusted=overrides != list(arguments[2:]))
        tokenizer = policy.tokenizer()
        tokenizer.chat_template = state.chat_template
        end_ids = Chat(tokenizer, template_kwargs(settings, policy), None).end_ids(policy.end_ids(tokenizer))
        pretrained = Pretrained(policy, classifier=settings.algorithm.objective == "reward_model", to_save=True)
        weights: Iterable[tuple[str, torch.Tensor]] = saved_weights(checkpoint.path / "actor", "model.")
        adapter = None
        if state.adapter:
            spec = AdapterSpec(state.adapter, 0, dict(weights))
            adapter, weights = Adapter(pretrained.skeleton(torch.float32), spec), spec.weights.items()
        scale = state.recipe.get("score_scale")
        with _destination(folder, settings) as destination:
            write_model(pretrained, weights, adapter, getattr(torch, state.compute_dtype), destination)
            _describe(destination, settings, policy, tokenizer, end_ids, scale and ScoreScale(*scale))
        _announce(folder, settings)


def _starting_model(checkpoint: Checkpoint, settings: Settings, *, is_trusted: bool) -> ModelSource:
    """Find the model that the checkpoint's run started from.

    The checkpoint may be a stranger's, so unless `is_trusted` is set, it allows only code that this user has run
    before.
    """
    identity = checkpoint.state.identity
    model = with_stored_models(settings, identity).model
    if model.trust_remote_code and not is_trusted:
        files = ["config.json", "tokenizer_config.json", "*.py"]
        is_trusted = has_run_before(find_folder("model.path", str(model.path), model.revision, files)[0])
    policy = find_policy(changed(model, {"trust_remote_code": is_trusted}))
    if policy.fingerprint != identity["model"]:
        raise InputError(
            f"{policy} is not the model that {checkpoint.path} started from. Give that as model.path."
            + revision_hint(identity, policy)
        )
    if settings.model.trust_remote_code and not is_trusted and getattr(policy.config(), "auto_map", None):
        raise InputError(f"The run used code that comes with {policy}. To run that, add {_TRUST}.")
    return policy


@contextmanager
def _destination(parent: Path, settings: Settings) -> Iterator[Destination]:
    """Yield temporary folders to fill, and give them their final names once they are complete."""
    names = ["adapter", "model"] if settings.model.lora.is_on else ["model"]
    partials = {name: parent / f"{name}.partial" for name in names}
    with ExitStack() as stack:
        try:
            for partial in partials.values():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                stack.callback(shutil.rmtree, partial, ignore_errors=True)
            yield Destination(partials["model"], partials.get("adapter"), settings.model.export_dtype == "fp32")
        except OSError as error:
            raise InputError(f"The model cannot be written to {parent}. {brief(error)}") from None
        for name, partial in partials.items():
            partial.rename(parent / name)


def _announce(parent: Path, settings: Settings) -> None:
    log.info("\nThe trained model is in %s", parent / "model")
    if settings.model.lora.is_on:
        log.info("Its adapter alone is in %s", parent / "adapter")


def _describe(
    destination: Destination,
    settings: Settings,
    policy: ModelSource,
    tokenizer: Any,
    end_ids: frozenset[int],
    scale: ScoreScale | None,
) -> None:
    folder = destination.model
    if settings.algorithm.objective == "reward_model":
        describe_reward_model(folder, policy, tokenizer, settings, scale)
    elif end_ids != policy.end_ids(tokenizer):
        # A base model that learned to end its turns with the template's token has to stop there in `generate` too.
        file = folder / "generation_config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        file.write_text(json.dumps(config | {"eos_token_id": sorted(end_ids)}, indent=2))
    if (policy.folder / PROCESSORS_TEMPLATE).is_file() and isinstance(tokenizer.chat_template, str):
        (folder / PROCESSORS_TEMPLATE).write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    for place in filter(None, (folder, destination.adapter)):
        tokenizer.save_pretrained(place)
