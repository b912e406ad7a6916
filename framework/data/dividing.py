"""Dividing a row's messages or texts between its prompt and its responses."""

import re
from collections.abc import Sequence

from framework.data.columns import Columns
from framework.data.messages import (
    PREFILL,
    PREFILL_REASONING,
    REASONING_KEYS,
    Message,
    Messages,
    as_messages,
    common_start,
    reasoning_of,
)
from framework.errors import InputError

_SPEAKER = re.compile(r"(?m)^[#\s]*\w+:")  # such as "Assistant:" at the start of a line


def divided(columns: Columns, prompt: str | Messages, responses: Sequence[str | Messages]) -> list[str | Messages]:
    """Return the prompt and then the responses. After a prefill, a response goes on with the assistant's turn."""
    if isinstance(prompt, str) and len(responses) > 1 and all(str(one).startswith(prompt) for one in responses):
        columns.tally.change("both responses begin with the prompt's text, so the model reads it twice", columns.place)
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        return _without_repetition(columns, prompt, responses)
    *earlier, begun = prompt
    given = [_after_prefill(earlier, begun, as_messages(response, "assistant")) for response in responses]
    if not all(turns and turns[0]["role"] == "assistant" for turns in given) or not ends_in_prefill(columns, prompt):
        return _without_repetition(columns, prompt, responses)
    return [earlier, *([_joined(columns, begun, first), *rest] for first, *rest in given)]


def ends_in_prefill(columns: Columns, prompt: str | Messages) -> bool:
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        return False
    if len(prompt) == 1:
        raise InputError(f"{columns.place}: the prompt has nothing but the assistant's turn.")
    if "tool_calls" in prompt[-1]:
        raise InputError(f"{columns.place}: the prompt ends with a tool call. Add its result, or leave the call out.")
    columns.tally.change("the prompt ends within the assistant's turn, which the model continues", columns.place)
    return True


def with_prefills_joined(columns: Columns, messages: Messages) -> Messages:
    """Make one turn of each message that is marked as a prefill and the assistant's message after it."""
    joined: Messages = []
    for message in messages:
        if joined and joined[-1].get("prefix") and joined[-1]["role"] == message["role"] == "assistant":
            message = _joined(columns, joined.pop(), message)
        joined.append(message)
    return joined


def without_own_answer(
    conversation: Messages, responses: list[str | Messages]
) -> tuple[Messages | None, list[str | Messages]]:
    """Return the prompt and the responses of a pair whose conversation may end with one of those responses."""
    *earlier, last = conversation
    if not any(response in (last["content"], [last], conversation) for response in responses):
        return conversation, responses
    if not any(isinstance(turns, list) and turns[:1] == conversation[:1] for turns in responses):
        return earlier, responses
    given = [as_messages(response, "assistant") for response in responses]
    return None, [turns if turns[:1] == conversation[:1] else [*earlier, *turns] for turns in given]


def shared_prompt(columns: Columns, chosen: str, rejected: str, *, whole_turns: bool) -> str:
    """Return what two whole texts share, up to the first word in which they differ, or up to their last speaker."""
    size = common_start(chosen, rejected)
    word = re.search(r"[\s>\]][^\s>\]]*\Z", chosen[:size])
    prompt = chosen[: word.start() + 1 if word else size].rstrip(" ")
    speakers = list(_SPEAKER.finditer(prompt))
    # Bare responses often begin alike too. Their prompt is then in a column that has not been recognised.
    has_other_text = any(isinstance(value, str) and " " in value.strip() for value in columns.rest.values())
    if not prompt.strip() or (has_other_text and not speakers and "\n" not in prompt):
        raise columns.missing("prompt", "messages")
    columns.tally.change("what chosen and rejected share is the prompt, and no chat template applies", columns.place)
    return prompt[: speakers[-1].end()] if whole_turns and speakers else prompt


def _after_prefill(earlier: Messages, begun: Message, response: Messages) -> Messages:
    """Return what follows the prefill, if the response repeats the whole prompt and continues its last turn."""
    first, *rest = response[len(earlier) :] or [begun]
    is_longer = first["role"] == "assistant" and first["content"].startswith(begun["content"]) and first != begun
    if not earlier or response[: len(earlier)] != earlier or not is_longer:
        return response
    return [first | {"content": first["content"].removeprefix(begun["content"])}, *rest]


def _joined(columns: Columns, begun: Message, rest: Message) -> Message:
    """Join a prefill and its continuation into one turn, which has the continuation's flags."""
    joined = rest | {"content": begun["content"] + rest["content"], PREFILL: len(begun["content"])}
    if not (reasoning := reasoning_of(begun)):
        return joined
    if reasoning_of(rest) not in ("", reasoning):
        raise InputError(f"{columns.place}: the prefill and the response both have reasoning. Put it in <think> tags.")
    return joined | dict.fromkeys(REASONING_KEYS, reasoning) | {PREFILL_REASONING: True}


def _without_repetition(
    columns: Columns, prompt: str | Messages, responses: Sequence[str | Messages]
) -> list[str | Messages]:
    """Return a prompt and its responses, where a response may be the whole conversation or begin with a user turn."""

    def is_whole(turns: Messages) -> bool:
        return bool(turns) and turns[0]["role"] in ("system", "user")

    given = [as_messages(response, "assistant") for response in responses]
    if not any(map(is_whole, given)):
        return [prompt, *responses]
    if isinstance(prompt, list):
        wholes = [turns if turns[: len(prompt)] == prompt else prompt + turns for turns in given]
    else:
        wholes = [turns if is_whole(turns) else [{"role": "user", "content": prompt}, *turns] for turns in given]
        if not all(any(turn["content"].strip() == prompt.strip() for turn in turns) for turns in wholes):
            columns.tally.change("the response is a conversation of its own, so the prompt is left out", columns.place)
    shared = len(prompt) if isinstance(prompt, list) else 0
    while all(shared < len(turns) - 1 and turns[shared] == wholes[0][shared] for turns in wholes):
        if len(wholes) == 1 and wholes[0][shared]["role"] == "assistant":
            break
        shared += 1
    if len(wholes) > 1 and any(turn["role"] != "assistant" for turns in wholes for turn in turns[shared : shared + 1]):
        raise InputError(f"{columns.place}: chosen and rejected must differ first in a turn of the assistant.")
    return [wholes[0][:shared], *(turns[shared:] for turns in wholes)]
