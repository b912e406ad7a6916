"""Writing what a run trained, with all that the next stage needs to know of it."""

import json
import logging
from contextlib import nullcontext
from pathlib import Path

from framework.rewards.classifier import describe_reward_model
from trainer.inputs import Inputs
from trainer.offline import OfflineRecipe
from trainer.online import OnlineRecipe
from trainer.session import Session

log = logging.getLogger("windlass")


def export(session: Session, recipe: OnlineRecipe | OfflineRecipe) -> None:
    settings, inputs, directory = session.settings, session.inputs, session.directory
    with (
        directory.whole_folder("model") as folder,
        directory.whole_folder("adapter") if inputs.adapter else nullcontext() as adapter_folder,
    ):
        session.roles.actor.export(folder, adapter_folder, as_fp32=settings.model.export_dtype == "fp32")
        if isinstance(recipe, OfflineRecipe) and settings.algorithm.objective == "reward_model":
            describe_reward_model(folder, inputs.policy, inputs.tokenizer, settings, recipe.score_scale())
        else:
            _declare_end_ids(folder / "generation_config.json", inputs)
        inputs.tokenizer.save_pretrained(folder)
    log.info("\nThe trained model is in %s", directory.path / "model")
    if inputs.adapter:
        log.info("Its adapter alone is in %s", directory.path / "adapter")


def _declare_end_ids(file: Path, inputs: Inputs) -> None:
    """A base model that learned to end its turns with the template's token has to stop there in `generate` too."""
    if inputs.end_ids != inputs.policy.end_ids(inputs.tokenizer):
        config = json.loads(file.read_bytes()) if file.exists() else {}
        file.write_text(json.dumps(config | {"eos_token_id": sorted(inputs.end_ids)}, indent=2))
