"""The `export` command, which writes a checkpoint as a model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from engine.model.export import write_model
from engine.model.lora import Adapter
from engine.model.pretrained import Pretrained
from engine.training.shards import saved_weights
from framework.data.chat.render import Chat
from framework.dotted import changed
from framework.errors import InputError
from framework.models.adapters import AdapterSpec
from framework.models.remote_code import has_run_before
from framework.models.sources import ModelSource, find_folder, find_policy, quiet_transformers
from framework.rewards.classifier import ScoreScale, template_kwargs
from framework.settings.checks import refuse_url
from framework.settings.schema import Settings
from trainer.exports import announce_export, describe_export, export_destination
from trainer.monitor.display import Display
from trainer.startup.compose import restored
from trainer.startup.revisions import revision_hint, with_stored_models
from trainer.store.checkpoints import Checkpoint, find_checkpoint

_TRUST = "model.trust_remote_code=true"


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
        with export_destination(folder, settings) as destination:
            write_model(pretrained, weights, adapter, getattr(torch, state.compute_dtype), destination)
            describe_export(destination, settings, policy, tokenizer, end_ids, scale and ScoreScale(*scale))
        announce_export(folder, settings)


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
