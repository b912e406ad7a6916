"""Looking through a row's texts before they are rendered, for special tokens and for keys that nothing reads."""

import re
from typing import Any, NamedTuple

from framework.data.chat.specials import Specials
from framework.data.chat.template import REASONING_TAG, Template
from framework.data.messages import KNOWN_KEYS, Message, map_texts

_RESULT_KEYS = ("name", "tool_call_id")  # these tie a tool result to its call, as its position already does


class Screen(NamedTuple):
    tokenizer: Any
    template: Template
    specials: Specials
    specials_as_text: bool

    def message(self, message: Message, changes: list[str]) -> Message:
        for key, value in message.items():
            is_known = key in KNOWN_KEYS or (message["role"] == "tool" and key in _RESULT_KEYS)
            if not is_known and value not in ("", [], {}) and not self.template.reads_key(key):
                changes.append(f"nothing reads the key {key[:40]!r} of a message, so it has no effect")
        return map_texts(message, lambda text: self.text(text, message["role"], changes))

    def text(self, text: str, role: str, changes: list[str]) -> str:
        """Disguise the special tokens that a text spells, or note that they become those tokens."""

        def screened(found: re.Match[str]) -> str:
            if self._is_meant(found, role):
                return found[0]
            if role == "tool" or self.specials_as_text:
                return self.specials.disguise(found[0])
            changes.append(
                f"its text spells the special token {found[0]}, and becomes that token "
                "(data.special_tokens_as_text=true keeps it as text)"
            )
            return found[0]

        return (self.specials.control if role == "tool" else self.specials.special).sub(screened, text)

    def _is_meant(self, found: re.Match[str], role: str) -> bool:
        """Return whether a special token is deliberate: the assistant's reasoning tag, or plain text's start or end."""
        if role == "assistant" and REASONING_TAG.search(found[0]):
            return True
        is_start = found.start() == 0 and found[0] == self.tokenizer.bos_token
        is_end = found.end() == len(found.string) and found[0] == self.tokenizer.eos_token
        return not self.tokenizer.chat_template and (is_start or is_end)
