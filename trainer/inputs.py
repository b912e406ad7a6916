"""Everything that a run reads, found and checked before a worker starts."""

from dataclasses import dataclass
from typing import Any

from framework.errors import InputError
from framework.prompts import Prompt, PromptEncoder, set_chat_template
from framework.rewards.builtin import BUILT_IN
from framework.rewards.classifier import ClassifierCodec
from framework.rows import Row, read_rows
from framework.settings import Settings
from framework.sources import ModelSource, find_model


@dataclass(frozen=True)
class Inputs:
    policy: ModelSource
    critic: ModelSource | None
    reward_model: ClassifierCodec | None
    tokenizer: Any
    end_ids: frozenset[int]
    train: list[Prompt]
    val: list[Prompt]

    def source_of(self, role: str) -> ModelSource:
        own = {"critic": self.critic, "reward": self.reward_model.source if self.reward_model else None}
        return own.get(role) or self.policy


def read_inputs(settings: Settings) -> Inputs:
    data, trust = settings.data, settings.model.trust_remote_code
    train_rows, val_rows = read_rows(data.train_files, data.columns), read_rows(data.val_files, data.columns)
    if settings.reward.function in BUILT_IN:
        _require_answers(train_rows + val_rows, settings.reward.function)

    assert settings.model.path is not None
    policy = find_model("model.path", settings.model.path, trust)
    tokenizer = policy.tokenizer()
    set_chat_template(tokenizer, settings.model.chat_template)
    critic = policy if settings.algorithm.needs_critic else None
    if settings.critic.model.path is not None:
        critic = find_model("critic.model.path", settings.critic.model.path, trust)
        _require_same_vocabulary(critic, policy, tokenizer)
    reward_model = None
    if settings.reward.model.path is not None:
        source = find_model("reward.model.path", settings.reward.model.path, trust)
        reward_model = ClassifierCodec(source, settings.reward.model)

    encoder = PromptEncoder(tokenizer, settings.model, data)
    new_tokens, val_new_tokens = settings.rollout.max_new_tokens, settings.val.max_new_tokens
    train_limit = _prompt_limit(settings, [policy, critic or policy], "rollout", new_tokens)
    val_limit = _prompt_limit(settings, [policy], "val" if val_new_tokens else "rollout", val_new_tokens or new_tokens)
    train, val = encoder.encode(train_rows, *train_limit), encoder.encode(val_rows, *val_limit)
    _require_known_ids(train + val, policy)
    return Inputs(policy, critic, reward_model, tokenizer, policy.end_ids(tokenizer), train, val)


def _require_answers(rows: list[Row], function: str) -> None:
    """Try a built-in on each row now, so that a row it can't score doesn't end the run hours in."""
    for row in rows:
        try:
            BUILT_IN[function](row.data_source, "", row.answer, {"finish_reason": "eos"})
        except ValueError as error:
            raise InputError(f"{row.place}: reward.function={function} cannot score it: {error}") from None


def _vocabulary_size(source: ModelSource) -> int:
    return source.config().get_text_config().vocab_size


def _require_same_vocabulary(critic: ModelSource, policy: ModelSource, tokenizer: Any) -> None:
    theirs = critic.tokenizer().get_vocab()
    differs = any(theirs.get(token) != index for token, index in tokenizer.get_vocab().items())
    if differs or _vocabulary_size(critic) < _vocabulary_size(policy):
        raise InputError(f"{critic} has another vocabulary than {policy}. A critic reads the policy's token ids.")


def _require_known_ids(prompts: list[Prompt], policy: ModelSource) -> None:
    size = _vocabulary_size(policy)
    for prompt in prompts:
        if (largest := max(prompt.ids)) >= size:
            raise InputError(f"{prompt.row.place}: the prompt has token id {largest}, and {policy} embeds only {size}.")


def _prompt_limit(settings: Settings, readers: list[ModelSource], group: str, new_tokens: int) -> tuple[int, str]:
    """The most tokens that a prompt may have, and why."""
    limits = [(settings.data.max_prompt_tokens, "data.max_prompt_tokens")]
    for source in readers:
        if context := source.context_tokens():
            room = f"{source} has a context of {context} tokens, and {group}.max_new_tokens takes {new_tokens}"
            if new_tokens >= context:
                raise InputError(f"{room}, which leaves none for a prompt.")
            limits.append((context - new_tokens, room))
    return min(limits, key=lambda limit: limit[0])
