"""From rows to prompt token ids, and from sampled ids back to text. Training and validation share all of it."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    prefill: str = ""  # the start of the assistant's turn, with which the prompt ends


def encode_prompts(chat: Chat, rows: Sequence[Row], tally: Tally) -> list[Prompt]:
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
    return prompts


def _render(chat: Chat, row: Row, tally: Tally) -> tuple[Messages | None, str]:
    if not chat.has_template:
        return None, chat.plain(row)
    (messages,) = chat.conversations(row, tally)
    return messages, chat.render(row, messages, as_prompt=True)
