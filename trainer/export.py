"""Writing what a run trained, with all that the next stage needs to know of it: at its end, or from a checkpoint."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from engine.checkpoint import saved_weights
from engine.export import Destination, write_model
from engine.lora import Adapter
from engine.pretrained import Pretrained
from framework.adapters import AdapterSpec
from framework.data.chat import Chat
from framework.errors import InputError, brief
from framework.rewards.classifier import ScoreScale, describe_reward_model, template_kwargs
from framework.settings import Settings
from framework.settings_check import refuse_url
from framework.sources import ModelSource, find_model, quiet_transformers
from trainer.checkpoints import find_checkpoint
from trainer.compose import restored
from trainer.display import Display
from trainer.offline import OfflineRecipe
from trainer.online import OnlineRecipe
from trainer.session import Session

log = logging.getLogger("windlass")


def export_run(session: Session, recipe: OnlineRecipe | OfflineRecipe, step: int) -> None:
    settings, inputs, directory = session.settings, session.inputs, session.directory
    is_reward_model = settings.algorithm.objective == "reward_model"
    scale = recipe.score_scale() if is_reward_model and isinstance(recipe, OfflineRecipe) else None
    directory.make_room_for_export(step)
    with _destination(directory.path, settings) as destination:
        session.roles.actor.export(destination)
        _describe(destination, settings, inputs.policy, inputs.tokenizer, inputs.end_ids, scale)


def export_checkpoint(arguments: Sequence[str]) -> None:
    """The `export` command."""
    if len(arguments) < 2 or any(text.startswith(("-", "model.")) for text in arguments[:2]):
        raise InputError("Usage: export CHECKPOINT FOLDER [model.export_dtype=fp32] [model.path=...]")
    refuse_url("The checkpoint", arguments[0])
    refuse_url("The folder", arguments[1])
    quiet_transformers()
    with Display().open():
        checkpoint, folder = find_checkpoint("", arguments[0]), Path(arguments[1]).expanduser().absolute()
        state = checkpoint.state
        settings = restored(state.settings, arguments[2:])
        if taken := [name for name in ("model", "adapter") if (folder / name).exists()]:
            raise InputError(f"{folder} already holds {taken[0]}, which would be lost. Name another folder.")
        policy = find_model("model.path", str(settings.model.path), settings.model.trust_remote_code)
        if policy.fingerprint != state.identity["model"]:
            raise InputError(f"{policy} is not the model that {checkpoint.path} started from. Give that as model.path.")
        tokenizer = policy.tokenizer()
        tokenizer.chat_template = state.chat_template
        end_ids = Chat(tokenizer, template_kwargs(settings, policy), None).end_ids(policy.end_ids(tokenizer))
        pretrained = Pretrained(policy, classifier=settings.algorithm.objective == "reward_model")
        adapter = state.adapter and Adapter(pretrained.skeleton(torch.float32), AdapterSpec(state.adapter, 0))
        scale = state.recipe.get("score_scale")
        with _destination(folder, settings) as destination:
            weights = saved_weights(checkpoint.path / "actor", "model.")
            write_model(pretrained, weights, adapter or None, getattr(torch, state.compute_dtype), destination)
            _describe(destination, settings, policy, tokenizer, end_ids, scale and ScoreScale(*scale))


@contextmanager
def _destination(parent: Path, settings: Settings) -> Iterator[Destination]:
    """Folders to fill, which get their names only once they are whole."""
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
    log.info("\nThe trained model is in %s", parent / "model")
    if "adapter" in names:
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
    for place in filter(None, (folder, destination.adapter)):
        tokenizer.save_pretrained(place)
