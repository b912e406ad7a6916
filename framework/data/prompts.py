"""Renders and tokenises the prompts of the online recipes, in the same way for training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.data.chat.render import Changes, Chat, Rendered
from framework.data.excerpts import without_middle
from framework.data.messages import Messages, map_texts
from framework.data.readers.tally import Tally
from framework.data.rows import Row
from framework.errors import InputError


@dataclass(frozen=True)
class Prompt:
    row: Row
    messages: Messages | None  # None if the model continues plain text
    text: str
    ids: list[int]
    prefill: str = ""  # the start of the assistant's turn, with which the prompt ends


def encode_prompts(chat: Chat, rows: Sequence[Row], tally: Tally, max_tokens: int | None = None) -> list[Prompt]:
    """Render and tokenise each row's prompt. If one is far over `max_tokens`, its middle is not tokenised."""
    if not rows:
        return []
    rendered = [_render(chat, row, tally) for row in rows]
    texts = [
        one.text if max_tokens is None else without_middle(chat.tokenizer, one.text, max_tokens) for one in rendered
    ]
    prompts, reveal = [], chat.specials.revealed
    for row, one, (ids, _) in zip(rows, rendered, chat.specials.encode(texts, with_spans=False), strict=True):
        if not ids:
            raise InputError(f"{row.place}: the prompt comes out as no tokens.")
        text = reveal(one.text)
        messages = one.messages if text == one.text else map_texts(one.messages, reveal)
        prompts.append(Prompt(row, messages, text, chat.missing_start(row, ids) + ids, reveal(one.prefill)))
    return prompts


def _render(chat: Chat, row: Row, tally: Tally) -> Rendered:
    rendered = chat.prompt(row, changes := Changes())
    tally.change_in(changes, row.place)
    return rendered
