"""A tokenizer's special tokens, and encoding a text that spells one as ordinary text.

Before the template runs, such a spelling is disguised by replacing its first character with a private-use one. That
tells it apart from the tokens that the template writes, and keeps every position as it is.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import tokenizers

from framework.errors import InputError

_DISGUISE = "\ue000"

Spans = list[tuple[int, int]]


def start_ids(tokenizer: Any) -> list[int]:
    """Return the tokens that the tokenizer puts before a text."""
    bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return dressed[: dressed.index(bare[0])] if bare else []


class Specials:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = {n: token for n, token in tokenizer.added_tokens_decoder.items() if n != tokenizer.unk_token_id}
        self.ids = {index for index, token in added.items() if token.special}
        self.texts = {added[index].content for index in self.ids}
        # A template's own tags, such as Qwen's <tool_response>, are often tokens that are not declared special.
        template = f"{tokenizer.chat_template} <tool_call> </tool_call> <tool_response> </tool_response>"
        controls = self.texts | {token.content for token in added.values() if token.content in template}
        self._by_disguise = {_DISGUISE + text[1:]: text for text in controls if len(text.strip()) > 1}
        self.special = _any_of(self.texts & set(self._by_disguise.values()))
        self.control = _any_of(self._by_disguise.values())
        self._disguised = _any_of(self._by_disguise)

    def disguise(self, token: str) -> str:
        return _DISGUISE + token[1:]

    def kept_as_text(self, text: str, *, is_result: bool) -> str:
        """Disguise the special tokens in a text, and in a tool's result the template's own tags too."""
        return (self.control if is_result else self.special).sub(lambda found: self.disguise(found[0]), text)

    def unescaped(self, text: str) -> str:
        """Undo the escape that a template makes of a disguise when it writes JSON as ASCII."""
        head, *rests = text.split(_DISGUISE.encode("unicode_escape").decode())
        escape = text[len(head) :][:6]
        return head + "".join((_DISGUISE if self._disguised.match(_DISGUISE + r) else escape) + r for r in rests)

    def revealed(self, text: str) -> str:
        return self._disguised.sub(lambda found: self._by_disguise[found[0]], text) if _DISGUISE in text else text

    def encode(self, texts: list[str], with_spans: bool, with_ends: bool = False) -> list[tuple[list[int], Spans]]:
        """Return each text's ids and, if asked, their character spans. `with_ends` adds the start and end tokens."""
        encoded = self._tokenizer(
            texts,
            add_special_tokens=with_ends,
            return_offsets_mapping=with_spans,
            return_attention_mask=False,
            verbose=False,
        )
        spans = encoded["offset_mapping"] if with_spans else [[]] * len(texts)
        return [
            self._encode_disguised(text, with_ends) if _DISGUISE in text and self._disguised.search(text) else found
            for text, found in zip(texts, zip(encoded["input_ids"], spans, strict=True), strict=True)
        ]

    def _encode_disguised(self, text: str, with_ends: bool) -> tuple[list[int], Spans]:
        """Encode a text that has disguised tokens.

        The real and the disguised spellings are swapped, and a tokenizer is used whose special tokens are the
        disguises.
        """
        backend, real_ids = self._swapped
        encoding = backend.encode(
            self._either.sub(lambda found: self._by_disguise.get(found[0]) or self.disguise(found[0]), text),
            add_special_tokens=with_ends,
        )
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [real_ids.get(token, token) if end else token for token, (_, end) in pairs], encoding.offsets

    @cached_property
    def _either(self) -> re.Pattern[str]:
        return _any_of([*self._by_disguise, *self._by_disguise.values()])

    @cached_property
    def _swapped(self) -> tuple[Any, dict[int, int]]:
        if not self._tokenizer.is_fast:
            raise InputError("model.path: encoding a special token as text needs a tokenizer with a tokenizer.json.")
        described, controls = json.loads(self._tokenizer.backend_tokenizer.to_str()), set(self._by_disguise.values())
        for token in described["added_tokens"]:
            token["content"] = self.disguise(token["content"]) if token["content"] in controls else token["content"]
        backend = tokenizers.Tokenizer.from_str(json.dumps(described | {"truncation": None, "padding": None}))
        new_ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[token["content"]]: token["id"] for token in described["added_tokens"]}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")
