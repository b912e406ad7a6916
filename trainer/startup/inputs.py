"""Everything that a run reads, found and checked before a worker starts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.agents.agent import Agent, AgentPlay
from framework.agents.chat import AgentChat
from framework.agents.offer import UNKNOWN_OFFER
from framework.algorithms.algorithm import Algorithm, find_algorithm
from framework.data.cache.stored_rows import digest_of
from framework.data.chat.render import Chat, set_chat_template
from framework.data.mixing import Joined
from framework.episodes import Play, single_turn
from framework.errors import InputError
from framework.models.adapters import AdapterSpec, adapters_template, find_adapter, find_base
from framework.models.sources import ModelSource, find_model
from framework.rewards.classifier import ClassifierCodec, template_kwargs
from framework.settings.schema import Settings
from trainer.startup.splits import DataReader, Readers

log = logging.getLogger("windlass")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    policy: ModelSource
    adapter: AdapterSpec | None
    critic: ModelSource | None
    reference: ModelSource
    reward_model: ClassifierCodec | None
    tokenizer: Any
    end_ids: frozenset[int]
    train: Joined  # Prompts, or lists of Examples
    val: Sequence[Any]
    data_digests: list[str]
    algorithm: Algorithm | None  # None unless an online recipe is training
    play: Play = single_turn  # how an online recipe rolls out a row
    # These are the digests as release 0.1.0 computed them. They are lazy, since that loads a Hub data set.
    former_data_digests: Callable[[], list[str]] = list
    data_commits: dict[str, str] = field(default_factory=dict)  # the commit of each Hub data set
    columns: frozenset[str] = frozenset()  # the names of all columns in the data files

    def source_of(self, role: str) -> ModelSource:
        reward = self.reward_model.source if self.reward_model else None
        return {"critic": self.critic, "reference": self.reference, "reward": reward}.get(role) or self.policy


def read_inputs(
    settings: Settings, *, trains: bool = True, data_commits: dict[str, str] | None = None, agent: Agent | None = None
) -> Inputs:
    """Find and check the models and the data. `data_commits` are those of an earlier start of the same run."""
    is_rl = trains and settings.algorithm.is_online
    algorithm = find_algorithm(settings) if is_rl else None
    data = DataReader(settings, trains=trains, scores=is_rl, commits=data_commits)
    policy, chat, end_ids = read_policy(settings)
    adapter = find_adapter(settings.model.lora, settings.run.seed)
    _require_fitting_head(settings, policy, adapter, trains)
    critic = _beside(policy, chat, "critic", settings) if algorithm and "values" in algorithm.needs else None
    reference = _beside(policy, chat, "reference", settings)
    reward_model = None
    if settings.reward.model.path is not None:
        own = settings.reward.model
        source = find_model("reward.model.path", str(own.path), settings.model.trust_remote_code, revision=own.revision)
        reward_model = ClassifierCodec(source, own, settings.data.special_tokens_as_text)
    offer = agent.offer if agent else UNKNOWN_OFFER if settings.agent.is_on else None
    readers, play = Readers(chat, end_ids, policy, [critic or policy, reference], offer), None
    if agent:
        play = agent_play(agent, settings, readers, trains=trains)
        end_ids |= play.chat.end_ids
    train, val = data.encode(readers)
    if agent and all(agent.offer.is_single_turn(prompt.row) for prompt in (train if trains else val)):
        raise InputError(
            "No row gets the tools, since none has agent_name=tool_agent. Add that column, or set "
            "agent.default_loop=tool_agent for the rows that lack it."
        )
    files = list(data.files.values())
    return Inputs(
        policy=policy,
        adapter=adapter,
        critic=critic,
        reference=reference,
        reward_model=reward_model,
        tokenizer=chat.tokenizer,
        end_ids=end_ids,
        train=train,
        val=val,
        data_digests=list(map(digest_of, files)),
        algorithm=algorithm,
        play=play or single_turn,
        former_data_digests=lambda: [one.former_digest for one in files],
        data_commits=data.commits,
        columns=frozenset(data.columns),
    )


def agent_play(agent: Agent, settings: Settings, readers: Readers, *, trains: bool) -> AgentPlay:
    """Return the agent's way to play a row, or refuse a chat template or an environment that does not allow one."""
    chat = AgentChat(readers.chat, settings.agent.call_format)
    chat.require_turns(with_tools=agent.offer.has_tools)
    if agent.offer.has_tools:
        own = (
            ""
            if readers.chat.template.writes_tools
            else " The chat template has no tools, so they go into the messages."
        )
        log.info("Tool calls are in the format %s.%s", chat.call_format, own)
    if needs_score := trains and settings.reward.is_by_source:
        agent.require_reward()
    contexts = filter(None, (source.context_tokens() for source in (readers.policy, *readers.others)))
    return AgentPlay(
        agent=agent, chat=chat, settings=settings, context_tokens=min(contexts, default=None), needs_score=needs_score
    )


def read_policy(settings: Settings, *, weights: bool = True) -> tuple[ModelSource, Chat, frozenset[int]]:
    """Return the model, its chat format and its end tokens."""
    model = settings.model
    policy = find_base(model, weights=weights)
    tokenizer = policy.tokenizer()
    set_chat_template(tokenizer, model.chat_template or adapters_template(model.lora))
    arguments = template_kwargs(settings, policy)
    chat = Chat(tokenizer, arguments, settings.data.system_prompt, settings.data.special_tokens_as_text)
    return policy, chat, chat.end_ids(policy.end_ids(tokenizer))


def _beside(policy: ModelSource, chat: Chat, role: str, settings: Settings) -> ModelSource:
    """Find the model of the critic or the reference, which has to share the policy's vocabulary."""
    if (own := getattr(settings, role).model).path is None:
        return policy
    source = find_model(f"{role}.model.path", own.path, settings.model.trust_remote_code, revision=own.revision)
    theirs = source.tokenizer().get_vocab()
    differs = any(theirs.get(token) != index for token, index in chat.tokenizer.get_vocab().items())
    if differs or source.vocabulary_size() < policy.vocabulary_size():
        raise InputError(f"{source} has another vocabulary than {policy}. A {role} reads the policy's token ids.")
    if role == "reference" and source.is_classifier():
        raise InputError(f"{source} is a reward model or classifier, not a language model.")
    return source


def _require_fitting_head(settings: Settings, policy: ModelSource, adapter: AdapterSpec | None, trains: bool) -> None:
    if settings.algorithm.objective != "reward_model":
        if policy.is_classifier():
            raise InputError(f"{policy} is a reward model or classifier. In a run, that is reward.model.path.")
    elif policy.is_classifier():
        if (labels := policy.config().num_labels) != 1:
            raise InputError(f"{policy} has {labels} labels, and a reward model has one.")
    elif not trains and not (adapter and "score.weight" in adapter.weights):
        raise InputError(f"{policy} has no score head to evaluate. Give a model that recipe=reward_model made.")
