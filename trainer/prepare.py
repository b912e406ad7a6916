"""`prepare`: fetches what a run needs, on a machine that has a network and may have no accelerator."""

from framework.rewards.processes import RewardFunction
from framework.settings import Settings
from framework.sources import quiet_transformers
from trainer.display import Display
from trainer.inputs import read_inputs


def prepare(settings: Settings) -> None:
    quiet_transformers()
    with Display().open() as display:
        inputs = read_inputs(settings)
        for source in dict.fromkeys(map(inputs.source_of, settings.roles)):
            display.line(f"{source} is in {source.folder}")
        if settings.reward.function is not None:  # last, since it may need what only the compute nodes have
            RewardFunction(settings.reward.function, settings.reward).close()
        display.line(f"{len(inputs.train)} training and {len(inputs.val)} validation rows are in order.")
        display.line("The run now needs no network. Set HF_HUB_OFFLINE=1 for it, so that it doesn't wait for one.")
