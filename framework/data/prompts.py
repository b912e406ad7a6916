"""From rows to prompt token ids, and from sampled ids back to text. Training and validation share all of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from framework.data.chat import Chat
from framework.data.messages import Messages
from framework.data.rows import Row
from framework.data.tally import Tally
from framework.errors import InputError


@dataclass(frozen=True)
class Prompt:
    row: Row
    messages: Messages | None  # None: the model continues plain text
    text: str
    ids: list[int]


class Limit(NamedTuple):
    tokens: int
    reason: str

    def __str__(self) -> str:
        return f"{self.tokens} tokens ({self.reason})"


def encode_prompts(chat: Chat, rows: Sequence[Row], limit: Limit, when_long: str, tally: Tally) -> list[Prompt]:
    if not rows:
        return []
    rendered = [_render(chat, row, tally) for row in rows]
    encoded = chat.tokenizer([text for _, text in rendered], add_special_tokens=False, verbose=False)["input_ids"]
    prompts, checked_roles = [], set()
    for row, (messages, text), ids in zip(rows, rendered, encoded, strict=True):
        for index, message in enumerate(messages or ()):
            if message["role"] not in checked_roles:  # refuses a template that leaves such a message out
                chat.locate(row, messages or [], index, text, as_prompt=True)
                checked_roles.add(message["role"])
        if not ids:
            raise InputError(f"{row.place}: the prompt comes out as no tokens.")
        prompts.append(Prompt(row, messages, text, chat.missing_start(ids) + ids))
    return _within(chat.tokenizer, prompts, limit, when_long, tally)


def _render(chat: Chat, row: Row, tally: Tally) -> tuple[Messages | None, str]:
    if not chat.has_template:
        return None, chat.plain(row)
    (messages,) = chat.conversations(row, tally)
    return messages, chat.render(row, messages, as_prompt=True)


def _within(tokenizer: Any, prompts: list[Prompt], limit: Limit, when_long: str, tally: Tally) -> list[Prompt]:
    long = [prompt for prompt in prompts if len(prompt.ids) > limit.tokens]
    places = [f"{prompt.row.place} ({len(prompt.ids)} tokens)" for prompt in long]
    if long and when_long == "error":
        raise InputError(
            f"{len(long)} of {len(prompts)} prompts are over {limit}: {'; '.join(places[:5])}"
            f"{' ...' if len(long) > 5 else '.'} Change the limit, or set data.long_prompts=drop or truncate."
        )
    for place in places:
        if when_long == "drop":
            tally.drop(f"the prompt is over {limit}", place)
        else:
            tally.change(f"the beginning of the prompt is cut to leave {limit}", place)
    if when_long == "drop":
        return [prompt for prompt in prompts if len(prompt.ids) <= limit.tokens]
    return [_truncated(tokenizer, p, limit.tokens) if len(p.ids) > limit.tokens else p for p in prompts]


def _truncated(tokenizer: Any, prompt: Prompt, limit: int) -> Prompt:
    start = prompt.ids[:1] if prompt.ids[0] == tokenizer.bos_token_id and limit > 1 else []
    ids = start + prompt.ids[len(start) - limit :]
    return replace(prompt, ids=ids, text=tokenizer.decode(ids))
