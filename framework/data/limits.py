"""The limit on a row's length, and what becomes of a prompt that is over it."""

from dataclasses import replace
from typing import Any, NamedTuple

from framework.data.prompts import Prompt
from framework.data.tally import Tally
from framework.errors import InputError


class Limit(NamedTuple):
    tokens: int
    reason: str

    def __str__(self) -> str:
        return f"{self.tokens} tokens ({self.reason})"


def within(tokenizer: Any, prompts: list[Prompt], limit: Limit, when_long: str, tally: Tally) -> list[Prompt]:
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
