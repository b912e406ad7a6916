"""`prepare`: fetches what a run needs, on a machine that has a network and may have no accelerator."""

from framework.agents.agent import open_agent
from framework.models.sources import quiet_transformers
from framework.rewards.scoring import RewardFunctions
from framework.roles import roles_of
from framework.settings.schema import Settings
from trainer.monitor.display import Display
from trainer.startup.inputs import read_inputs
from trainer.startup.revisions import as_begun


def prepare(settings: Settings) -> None:
    quiet_transformers()
    with Display().open() as display:
        pinned, data_commits = as_begun(settings)
        inputs = read_inputs(pinned, data_commits=data_commits)
        for source in dict.fromkeys(map(inputs.source_of, roles_of(settings))):
            display.line(f"{source} is in {source.folder}")
        # Load these last, since they may need something that only the compute nodes have.
        with RewardFunctions(settings.reward) as rewards, open_agent(settings):
            rewards.start({} if settings.reward.is_by_source else settings.reward.terms)
        display.line(f"{len(inputs.train)} training and {len(inputs.val)} validation rows are in order.")
        display.line("The run now needs no network. Set HF_HUB_OFFLINE=1 for it, so that it doesn't wait for one.")
