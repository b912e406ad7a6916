"""The limit on a row's length, and what becomes of a prompt that is over it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from framework.data.excerpts import WHOLE_CHARACTERS
from framework.data.prompts import Prompt
from framework.data.readers.tally import Tally
from framework.errors import InputError

_NAMED_ROWS = 5


class Limit(NamedTuple):
    tokens: int
    reason: str

    def __str__(self) -> str:
        return f"{self.tokens} tokens ({self.reason})"


def within(tokenizer: Any, prompts: Iterable[Prompt], limit: Limit, when_long: str, tally: Tally) -> Iterator[Prompt]:
    total, refused = 0, list[str]()
    for prompt in prompts:
        total += 1
        if len(prompt.ids) <= limit.tokens:
            yield prompt
            continue
        bound = "at least " if len(prompt.text) > WHOLE_CHARACTERS else ""  # not all of it is tokenised
        place = f"{prompt.row.place} ({bound}{len(prompt.ids)} tokens)"
        if when_long == "error":
            refused.append(place)
        elif when_long == "drop":
            tally.drop(f"the prompt is over {limit}", place)
        else:
            tally.change(f"the beginning of the prompt is cut to leave {limit}", place)
            yield _truncated(tokenizer, prompt, limit.tokens)
    if refused:
        raise InputError(
            f"{len(refused)} of {total} prompts are over {limit}: {'; '.join(refused[:_NAMED_ROWS])}"
            f"{' ...' if refused[_NAMED_ROWS:] else '.'} Change the limit, or set data.long_prompts=drop or truncate."
        )


def _truncated(tokenizer: Any, prompt: Prompt, limit: int) -> Prompt:
    start = prompt.ids[:1] if prompt.ids[0] == tokenizer.bos_token_id and limit > 1 else []
    ids = start + prompt.ids[len(start) - limit :]
    return replace(prompt, ids=ids, text=tokenizer.decode(ids))
