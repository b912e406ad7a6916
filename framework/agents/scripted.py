"""Playing an episode without a model, so that its tokens can be checked before training."""

import asyncio
from dataclasses import replace
from typing import Any

from framework.agents.agent import AgentPlay
from framework.agents.chat import AgentChat
from framework.data.chat.render import Chat
from framework.data.messages import Message, Messages
from framework.data.prompts import Prompt
from framework.data.rows import Row
from framework.episodes import Episode
from framework.sampling import Completion, SamplingParams

_MOST_TURNS = 3
_ANSWER = {"role": "assistant", "content": "This is a scripted answer."}
_PLACEHOLDERS = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}


class _Script(AgentChat):
    """A stand-in for the sampler, which calls the first tool that it is offered and then answers in words.

    It is also the episode's chat format, since only there does it get to see a program's tools.
    """

    def __init__(self, chat: Chat, play: AgentPlay, row: Row) -> None:
        super().__init__(chat, play.settings.agent.call_format)
        self.params, self.group_seed = SamplingParams(play.settings.rollout.max_new_tokens), 0
        self.tools, self._script_row, self._has_called = row.tools, row, False

    def prompt_ids(self, row: Row, messages: Messages, tools: list[Message] | None) -> list[int]:
        self.tools = tools or self.tools
        return super().prompt_ids(row, messages, tools)

    async def __call__(self, prompt_ids: list[int], *, max_new_tokens: int | None = None, **_: Any) -> Completion:
        message: Message = _ANSWER
        if self.tools and not self._has_called:
            message, self._has_called = _calling(self.tools[0]["function"]), True
        ids = self.written(self._script_row, [{"role": "user", "content": "?"}], message, self.tools)
        kept = ids[:max_new_tokens]
        text = self.text(kept, special_tokens=False)
        return Completion(kept, [0.0] * len(kept), "eos" if kept == ids else "length", text)


def scripted_episode(play: AgentPlay, chat: Chat, prompt: Prompt) -> tuple[Episode, list[Message]]:
    """Play a row with the real tools, environment or program, and return the episode and the tools on offer.

    A failure is part of the episode, since a made-up turn may well be one that the user's code does not expect.
    """
    settings, script = play.settings, _Script(chat, play, prompt.row)
    agent = settings.agent.model_copy(
        update={"max_turns": min(settings.agent.max_turns or _MOST_TURNS, _MOST_TURNS), "retries": 0}
    )
    reward = settings.reward.model_copy(update={"on_error": "skip"})
    own = replace(play, chat=script, settings=settings.model_copy(update={"agent": agent, "reward": reward}))
    return asyncio.run(own(prompt, script)), script.tools or []


def _calling(function: Message) -> Message:
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties") or {}
    arguments = {name: _placeholder(properties.get(name) or {}) for name in parameters.get("required") or ()}
    call = {"id": "000000001", "type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _placeholder(schema: Message) -> Any:
    if schema.get("enum"):
        return schema["enum"][0]
    kind = schema.get("type")
    return _PLACEHOLDERS.get(str(kind[0] if isinstance(kind, list) and kind else kind), "1")
