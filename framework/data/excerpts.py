"""Finding the part of a very long text that has to be tokenised, when only so many tokens of it can be kept."""

from itertools import accumulate
from typing import Any

from framework.data.messages import Messages

# A text of up to this many characters is always tokenised whole.
WHOLE_CHARACTERS = 2**17
_MARGIN_TOKENS = 256  # next to a cut, the tokens may differ from those of the whole text
_START_CHARACTERS = 256
_WHOLE_MESSAGES = 64


def enough_characters(tokenizer: Any, text: str, tokens: int, *, from_end: bool = False) -> int:
    """Return a number of characters at the text's start or end that hold well over `tokens` tokens, or its length."""
    size = max(WHOLE_CHARACTERS // 2, 4 * tokens)
    while 2 * size < len(text):
        part = text[-size:] if from_end else text[:size]
        if len(tokenizer.encode(part, add_special_tokens=False, verbose=False)) > tokens + _MARGIN_TOKENS:
            return size
        size *= 2
    return len(text)


def without_middle(tokenizer: Any, text: str, tokens: int) -> str:
    """Cut the middle out of a very long text.

    The result has the same first token and the same last `tokens` tokens, and is over `tokens` long if the original is.
    """
    size = enough_characters(tokenizer, text, tokens, from_end=True)
    return text if size == len(text) else text[:_START_CHARACTERS] + text[-size:]


def without_far_turns(messages: Messages, tokens: int) -> Messages:
    """Drop the turns far beyond the first `tokens` tokens, since some templates take quadratic time.

    The last exchange stays, because templates write that one differently.
    """
    if len(messages) <= _WHOLE_MESSAGES:
        return messages
    # Each word is at least one token. The assistant's words don't count, since a template may drop its reasoning.
    words = [0, *accumulate(0 if m["role"] == "assistant" else len(m["content"].split()) for m in messages)]
    far = [n for n, m in enumerate(messages) if m["role"] == "user" and words[n] > tokens + _MARGIN_TOKENS]
    return messages[: far[0]] + messages[far[-1] :] if far else messages
