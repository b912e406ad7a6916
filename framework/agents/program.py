"""Episodes that the user's own agent program plays, by calling the model through the endpoint."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from framework.agents.call_tree import Call, CallTree
from framework.agents.chat import AgentChat
from framework.agents.endpoint import Delivery, Endpoint
from framework.agents.interface import Ending, EpisodeBroken, Lease, ProgramRaised
from framework.agents.openai_format import MODEL, Answer, ApiError, ChatRequest
from framework.agents.transcript import Transcript
from framework.data.messages import Message, Messages, as_messages
from framework.data.prompts import Prompt
from framework.episodes import Conversation, EndReason, Episode, Generate
from framework.errors import InputError
from framework.sampling import Completion
from framework.settings.groups.agent import AgentSettings

_CODES = {"max_turns": "max_turns_exceeded", "length": "context_length_exceeded"}


async def play_program(
    prompt: Prompt,
    generate: Generate,
    *,
    chat: AgentChat,
    lease: Lease,
    endpoint: Endpoint,
    settings: AgentSettings,
    max_sequence_tokens: int,
    is_only_reward: bool,
) -> Episode:
    """Play one attempt at an episode. Raise EpisodeBroken if the program fails, or gets no reply from the model.

    A program that raises an error because it has run into the limit on turns or tokens has not failed. It has no reward
    then, or 0 if `is_only_reward` says that no reward function will score the episode.
    """
    attempt = _Attempt(
        prompt, generate, chat=chat, endpoint=endpoint, max_turns=settings.max_turns, max_tokens=max_sequence_tokens
    )
    with endpoint.opened(attempt.complete) as access:
        try:
            row = dict(prompt.row.columns)
            ending = await lease.run_program(row=row, base_url=endpoint.base_url, api_key=access.key, model=MODEL)
            end = attempt.limit if attempt.was_just_refused else None
        except EpisodeBroken as error:
            if not (end := attempt.limit_behind(error)) and not access.fault:
                raise
            if end and _CODES[end] not in str(error):
                endpoint.warn_once(
                    "excused", f"This error followed a limit, so its episode ends at that limit. {error}"
                )
            ending = Ending(score=0.0 if is_only_reward else None)
    if access.fault:
        raise access.fault
    if not attempt.tree.seen():
        if access.last_refusal:
            raise EpisodeBroken(f"agent.program got no reply from the model. Its last error: {access.last_refusal}")
        raise EpisodeBroken(
            "agent.program never called the model, or never waited for its reply. Give its client the base_url and "
            "api_key that it is called with."
        )
    return attempt.episode(ending, end)


class _Attempt:
    """The model's side of one attempt at an episode. Everything here runs on the step's event loop."""

    def __init__(
        self,
        prompt: Prompt,
        generate: Generate,
        *,
        chat: AgentChat,
        endpoint: Endpoint,
        max_turns: int | None,
        max_tokens: int,
    ) -> None:
        self._prompt, self._generate, self._chat, self._endpoint = prompt, generate, chat, endpoint
        self._max_turns, self._max_tokens = max_turns, max_tokens
        self.tree, self._has_tools = CallTree(), False
        self.limit: EndReason | None = None  # the last limit for which a request was refused
        self.was_just_refused = False  # whether that request was the last one
        self._sampling = 0  # the turns that are being sampled
        self._waited_s, self._idle_since = 0.0, time.monotonic()

    async def complete(self, request: ChatRequest, delivery: Delivery) -> Answer:
        self._warn_of_sampling(request.sampling)
        self._require_turns(request.choices)
        parent, added = self.tree.find(request.messages, request.tools)
        added_ids = self._encoded(parent, added, request.tools)
        prompt_ids = [*parent.ids(), *added_ids] if parent else added_ids
        budget = min(self._room_after(prompt_ids), self._generate.params.max_new_tokens)
        budget = min(budget, request.max_tokens or budget)
        self.was_just_refused = False
        if parent:
            parent.is_extended = True
        with self._sampling_turns(request.choices):
            completions = await asyncio.gather(
                *(self._generate(prompt_ids, max_new_tokens=budget, stop=request.stop) for _ in range(request.choices))
            )
        self._has_tools |= bool(request.tools)
        replies = []
        for completion in completions:
            reply, tool_calls, malformed_calls = self._reply(prompt_ids, completion, request)
            call = Call(
                delivery=delivery,
                parent=parent,
                added=added,
                added_ids=added_ids,
                completion=completion,
                reply=reply,
                tool_calls=tool_calls,
                malformed_calls=malformed_calls,
            )
            self.tree.add(call, request.messages, request.tools)
            replies.append(reply)
        return Answer(
            messages=replies,
            are_cut_off=[completion.finish_reason == "length" for completion in completions],
            prompt_tokens=len(prompt_ids),
            completion_tokens=sum(len(completion.tokens) for completion in completions),
        )

    def limit_behind(self, error: EpisodeBroken) -> EndReason | None:
        """Return the limit that caused this error, if any. A program may also get past a refusal, and fail later."""
        if (
            self.limit
            and isinstance(error, ProgramRaised)
            and (self.was_just_refused or _CODES[self.limit] in str(error))
        ):
            return self.limit
        return None

    def episode(self, ending: Ending, end: EndReason | None) -> Episode:
        calls, transcript = self.tree.seen(), Transcript()
        for call in calls:
            transcript.add(call.prompt_ids(), call.completion)
        last, malformed_calls = calls[-1], sum(call.malformed_calls for call in calls)
        first, messages, asked = calls[0], last.messages(), self._prompt.row.prompt
        conversation = Conversation(
            messages=messages,
            task=as_messages(asked, "user") if asked else first.added,
            prompt_messages=next(index for index, message in enumerate(messages) if self.tree.is_reply(message)),
            last_turn=last.completion,
            turns=transcript.turns,
            end=end or ("length" if last.completion.finish_reason == "length" else "done"),
            has_tools=self._has_tools,
            calls=sum(call.tool_calls for call in calls),
            malformed_calls=malformed_calls,
            failed_calls=malformed_calls,  # only the program knows how the other calls went
            waited_s=self._waited_s + (0.0 if self._sampling else time.monotonic() - self._idle_since),
        )
        text = self._chat.text(first.added_ids, special_tokens=True)
        return Episode(
            prompt=replace(self._prompt, messages=first.added, text=text, ids=first.added_ids),
            sequences=transcript.sequences(),
            text=last.reply["content"],
            text_with_special_tokens=last.completion.text_with_special_tokens,
            finish_reason="length" if conversation.end == "length" else last.completion.finish_reason,
            rewards={} if ending.score is None else {"program": ending.score},
            fields=ending.fields,
            conversation=conversation,
        )

    def _warn_of_sampling(self, asked: dict[str, Any]) -> None:
        params = self._generate.params
        used: dict[str, list[float]] = {"temperature": [params.temperature], "top_p": [params.top_p]}
        used["top_k"] = [params.top_k] if params.top_k else [0, -1]  # vLLM's clients turn it off with -1
        if others := [f"{name}={str(value)[:40]}" for name, value in asked.items() if value not in used.get(name, ())]:
            self._endpoint.warn_once(
                "sampling",
                f"agent.program asks for {', '.join(others)}, which has no effect. Training depends on how tokens are "
                "sampled, so the run's temperature, top_p and top_k always apply, and nothing else does.",
            )

    def _require_turns(self, turns: int) -> None:
        if self._max_turns is not None and len(self.tree.seen()) + self._sampling + turns > self._max_turns:
            self.limit, self.was_just_refused = "max_turns", True
            message = f"This request would take the episode beyond agent.max_turns={self._max_turns}."
            raise ApiError(message, code=_CODES["max_turns"])

    def _room_after(self, prompt_ids: list[int]) -> int:
        if len(prompt_ids) >= self._max_tokens:
            self.limit, self.was_just_refused = "length", True
            # Some clients recognise this error by OpenAI's wording, and not by its code.
            raise ApiError(
                f"This model's maximum context length is {self._max_tokens} tokens. However, your messages resulted in "
                f"{len(prompt_ids)} tokens. Please reduce the length of the messages.",
                code=_CODES["length"],
                param="messages",
            )
        return self._max_tokens - len(prompt_ids)

    def _encoded(self, parent: Call | None, added: Messages, tools: list[Message] | None) -> list[int]:
        """Return the ids that follow the parent's, or those of the whole prompt if there is no parent."""
        try:
            if parent is None:
                return self._chat.prompt_ids(self._prompt.row, added, tools)
            return self._chat.between(self._prompt.row, parent.messages(), parent.completion, added, tools)
        except InputError as error:
            raise ApiError(str(error), param="messages") from None

    @contextmanager
    def _sampling_turns(self, turns: int) -> Iterator[None]:
        """Count turns as being sampled. The time in which none is sampled is the program's own."""
        self._waited_s += 0.0 if self._sampling else time.monotonic() - self._idle_since
        self._sampling += turns
        try:
            yield
        finally:
            self._sampling -= turns
            self._idle_since = time.monotonic()

    def _reply(self, prompt_ids: list[int], completion: Completion, request: ChatRequest) -> tuple[Message, int, int]:
        """Return the message for the program, the number of calls in the turn, and how many of them are malformed."""
        tools = None if request.most_calls == 0 else request.tools
        reply = self._chat.reply(prompt_ids, completion, tools)
        message, calls = dict(reply.message), reply.message.get("tool_calls", [])
        known = {tool["function"]["name"] for tool in tools or ()}
        malformed = len(reply.malformed) + sum(call["function"]["name"] not in known for call in calls)
        if malformed:  # the API has no form for such a call, and clients raise an error at an unknown name
            message = dict(self._chat.reply(prompt_ids, completion, None).message)
        elif calls:
            message["tool_calls"] = calls[: request.most_calls]
        if completion.finish_reason == "stop":
            message = _cut_at_stop(message, completion.text, request.stop)
        return message, len(calls) + len(reply.malformed), malformed


def _cut_at_stop(message: Message, text: str, stop: tuple[str, ...]) -> Message:
    """Remove the stop string and the rest of its last token from a message that was parsed from `text`."""
    tail = text[min((text.find(one) for one in stop if one in text), default=len(text)) :]
    key = "reasoning_content" if message.get("reasoning_content") and not message["content"] else "content"
    # Parsing may have stripped the whitespace at either end.
    ending = next((one for one in (tail, tail.rstrip(), tail.strip()) if message[key].endswith(one)), "")
    return message | {key: message[key].removesuffix(ending)}
