"""The loop of an episode with tools or an environment: sample a turn, answer it, and append the answer's tokens."""

import asyncio
import math
import pickle
import time
import uuid
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from framework.agents.chat import LONGEST_TOKEN, AgentChat, Reply
from framework.agents.interface import CallContext, Ending, EnvironmentKind, EpisodeBroken, Lease, ToolResult, Toolset
from framework.agents.offer import tool_name, tools_kwargs_of
from framework.agents.transcript import Transcript
from framework.data.messages import Message, Messages
from framework.data.prompts import Prompt
from framework.episodes import Conversation, EndReason, Episode, Generate
from framework.errors import InputError, suggest
from framework.sampling import Completion
from framework.settings.schema import AgentSettings

T = TypeVar("T")


class Turns:
    """One attempt at one episode. It raises EpisodeBroken if the user's code hangs or crashes."""

    def __init__(
        self,
        prompt: Prompt,
        messages: Messages,
        chat: AgentChat,
        toolsets: Mapping[str, Toolset],
        settings: AgentSettings,
    ) -> None:
        """Prepare an episode. `messages` is the prompt's conversation, and `toolsets` has each tool's by its name."""
        self._prompt, self._messages, self._chat = prompt, messages, chat
        self._toolsets, self._settings = toolsets, settings
        self._tools, self._request_id = prompt.row.tools, uuid.uuid4().hex
        self._environment: Lease | None = None
        self._copies = False  # whether reward functions get a copy of the environment
        self._takes_text, self._step_rewards, self._tool_rewards = False, list[float](), list[float]()
        self._extra_fields: Mapping[str, Any] = {}
        self._transcript, self._calls, self._malformed, self._failed, self._waited_s = Transcript(), 0, 0, 0, 0.0

    async def reset(self, environment: Lease, name: str, kind: EnvironmentKind, seed: int, *, copies: bool) -> None:
        """Start the environment, and add its first text to the prompt."""
        row, messages = self._prompt.row, self._messages
        self._environment, self._takes_text, self._copies = environment, kind.takes == "text", copies
        opening = await self._timed(environment.reset(name=name, row=row.columns, messages=messages, seed=seed))
        if opening.messages is not None:
            messages = list(opening.messages)
        if opening.text and messages and messages[-1]["role"] == "user":
            gap = "\n\n" * self._takes_text  # TRL's environments bring their own
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + gap + opening.text}]
        elif opening.text:
            messages = [*messages, {"role": "user", "content": opening.text}]
        if not any(message["role"] == "user" for message in messages) and not self._prompt.ids:
            raise EpisodeBroken("the row has no prompt, and the environment's reset gave no text.")
        if messages != self._messages:
            try:
                ids = self._chat.prompt_ids(row, messages, self._tools)
            except InputError as error:
                raise EpisodeBroken(f"the environment's first text cannot be rendered. {error}") from None
            text = self._chat.text(ids, special_tokens=True)
            self._prompt, self._messages = replace(self._prompt, messages=messages, text=text, ids=ids), messages

    async def play(self, generate: Generate, max_sequence_tokens: int) -> Episode:
        """Take turns until the episode ends. `rollout.max_new_tokens` covers all of them, and the results."""
        ids, prompt_messages = self._prompt.ids, len(self._messages)
        limit = min(len(ids) + generate.params.max_new_tokens, max_sequence_tokens)
        if len(ids) >= limit:
            raise EpisodeBroken(
                f"with the environment's first text, the prompt has {len(ids)} tokens, and a whole episode may have "
                f"{limit}. Raise data.max_prompt_tokens, or shorten the text."
            )
        while True:
            completion = await generate(ids, max_new_tokens=limit - len(ids))
            self._transcript.add(ids, completion)
            reply = self._chat.reply(ids, completion, self._tools)
            self._messages = [*self._messages, reply.message]
            added, end = await self._answer(reply, is_cut=completion.finish_reason == "length")
            if end is None:
                ids = self._continued([*ids, *completion.ids], completion, added, limit)
                end = None if ids else "length"
            if end is not None:
                break
            self._messages = [*self._messages, *added]
        ending = await self._timed(self._environment.finish(copies=self._copies)) if self._environment else Ending()
        (sequence,) = self._transcript.sequences()
        said = sequence.ids_T[: -1 if completion.finish_reason == "eos" else None].tolist()
        rewards = [*self._step_rewards, *([] if ending.score is None else [ending.score])]
        return Episode(
            prompt=self._prompt,
            sequences=(sequence,),
            text=self._chat.text(said, special_tokens=False),
            text_with_special_tokens=self._chat.text(said, special_tokens=True),
            finish_reason="length" if end == "length" else completion.finish_reason,
            rewards={"environment": math.fsum(rewards)} if rewards or self._takes_text else {},
            fields=ending.fields,
            conversation=Conversation(
                messages=self._messages,
                prompt_messages=prompt_messages,
                task=self._messages[:prompt_messages],
                last_turn=completion,
                turns=self._transcript.turns,
                end=end,
                has_tools=bool(self._tools),
                calls=self._calls,
                malformed_calls=self._malformed,
                failed_calls=self._failed,
                waited_s=self._waited_s,
                tool_rewards=tuple(self._tool_rewards),
                extra_fields=self._extra_fields,
                environment=ending.environment,
            ),
        )

    def _continued(self, ids: list[int], completion: Completion, added: Messages, limit: int) -> list[int]:
        """Return the next turn's prompt, or nothing if the added messages leave the model no room."""
        if sum(len(message["content"]) for message in added) > LONGEST_TOKEN * (limit - len(ids)):
            return []  # tokenising a huge result would hold up all other episodes
        try:
            ids = ids + self._chat.between(self._prompt.row, self._messages, completion, added, self._tools)
        except InputError as error:
            raise EpisodeBroken(f"the answer to a turn cannot be rendered. {error}") from None
        return ids if len(ids) < limit else []

    async def _answer(self, reply: Reply, *, is_cut: bool) -> tuple[Messages, EndReason | None]:
        """Return the messages that answer a turn, and why the episode ends here, if it does."""
        limit: EndReason | None = "max_turns" if self._transcript.turns == self._settings.max_turns else None
        limit = "length" if is_cut else limit
        if reply.message.get("tool_calls") or reply.malformed:
            return ([], limit) if limit else (await self._timed(self._results(reply)), None)
        if self._environment is None or not self._takes_text:
            return [], "length" if is_cut else "answered"
        step = await self._timed(self._environment.step(reply.message["content"]))
        self._step_rewards.append(step.reward)
        if is_cut or not (step.terminated or step.truncated):
            return step.messages, limit
        return [], "done" if step.terminated else "max_turns"

    async def _results(self, reply: Reply) -> Messages:
        """Run a turn's calls, and return a tool message for each. Only an environment's methods wait for each other."""
        calls, in_order = reply.message.get("tool_calls", []), asyncio.Lock()
        tasks = [
            asyncio.create_task(self._run(number, call["function"], in_order)) for number, call in enumerate(calls)
        ]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        self._calls += len(calls) + len(reply.malformed)
        self._malformed += len(reply.malformed)
        self._failed += sum(result.is_error for result in results) + len(reply.malformed)
        # As in verl, a call that fails has the reward 0, and one beyond the limit has none.
        rewards = (0.0 if one.is_error else one.reward for one in results[: self._settings.max_calls_per_turn])
        self._tool_rewards += [reward for reward in rewards if reward is not None]
        self._extra_fields = _merged(self._extra_fields, [result.extra_fields or {} for result in results])
        answers = [
            {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": self._cut(result)}
            for call, result in zip(calls, results, strict=True)
        ]
        return answers + [{"role": "tool", "content": explanation} for explanation in reply.malformed]

    async def _run(self, number: int, function: Message, in_order: asyncio.Lock) -> ToolResult:
        name, arguments, names = function["name"], function["arguments"], list(map(tool_name, self._tools or ()))
        if (most := self._settings.max_calls_per_turn) and number >= most:
            return ToolResult(f"Error: this call was not run, since a turn may have only {most}.", is_error=True)
        if name not in names:
            self._malformed += 1
            hint = suggest(name[:100], names) or f" The tools are {', '.join(names)}."
            return ToolResult(f"Error: there is no tool {name[:100]!r}.{hint}", is_error=True)
        if name not in self._toolsets and self._environment:
            async with in_order:
                return await self._environment.call(name, arguments)
        context = CallContext(
            request_id=self._request_id,
            messages=self._messages,
            tools_kwargs=tools_kwargs_of(self._prompt.row),
            extra_fields=self._extra_fields,
        )
        return await self._toolsets[name].call(name, arguments, context)

    def _cut(self, result: ToolResult) -> str:
        text, settings = result.text, self._settings
        if (size := settings.max_result_characters) and len(text) > size and not result.is_error:
            text = {
                "start": f"{text[:size]}...(truncated)",
                "end": f"(truncated)...{text[-size:]}",
                "ends": f"{text[: size // 2]}...(truncated)...{text[len(text) - size // 2 :]}",
            }[settings.result_keeps]
        if settings.max_result_tokens:
            return self._chat.shortened(text, settings.max_result_tokens, settings.result_keeps)
        return text

    async def _timed(self, work: Awaitable[T]) -> T:
        began = time.monotonic()
        result = await work
        self._waited_s += time.monotonic() - began
        return result


def _merged(before: Mapping[str, Any], copies: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Combine the changes that concurrent calls made to their copies of the fields. Arrays compare only as pickles."""
    merged = dict(before)
    for key, value in (item for copy in copies for item in copy.items()):
        if key not in before or pickle.dumps(value) != pickle.dumps(before[key]):
            merged[key] = value
    return merged
