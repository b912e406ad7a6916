"""Finding a record's columns by their roles."""

from collections.abc import Sequence
from typing import Any

from framework.data.messages import NO_MEDIA, Messages, as_flag, as_text, is_missing, parsed, text_or_messages
from framework.data.readers.files import Record
from framework.data.readers.tally import Tally
from framework.errors import InputError
from framework.settings.schema import ColumnSettings

# For each role, the first of these columns that has a value is used.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "problem", "instruction", "query", "input"),
    "response": ("completion", "response", "output", "solution", "answer", "reward_model.ground_truth"),
    "answer": ("reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "response", "output"),
    "chosen": ("chosen", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "enable_thinking": ("enable_thinking",),
    "text": ("text", "content", "document"),
}
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
# The arguments of apply_chat_template that do not go to the template as they are.
_OWN_ARGUMENTS = frozenset(
    {"chat_template", "conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize"}
)


class Columns:
    """One record's values. Those that are taken for a role leave `rest`."""

    def __init__(self, record: Record, named: ColumnSettings, tally: Tally) -> None:
        self.record, self.place, self.named, self.tally = record, record.place, named, tally
        self.rest = dict(record.values)
        self.used: list[str] = []
        self._spellings: dict[str, list[str]] = {}
        for key in self.rest:
            self._spellings.setdefault(key.strip().lower(), []).append(key)

    def take(self, *names: str) -> Any:
        """Remove and return the first of these columns that has a value, ignoring case.

        A dotted name is read but not removed.
        """
        for name in names:
            for key in [name, *self._spellings.get(name.lower(), ())]:
                if not is_missing(self.rest.get(key)):
                    self.used.append(name)
                    return self.rest.pop(key)
            value: Any = self.rest
            for part in name.split("."):
                pairs = value.items() if isinstance(value, dict) and "." in name else ()
                value = next((item for key, item in pairs if key.lower() == part.lower()), None)
            if not is_missing(value):
                self.used.append(name)
                return value
        return None

    def peek(self, *names: str) -> Any:
        """Return a value as `take` does, but leave it in `rest`, for the reward."""
        rest = dict(self.rest)
        value, self.rest = self.take(*names), rest
        return value

    def find(self, role: str) -> Any:
        """Take the value of the column for this role. Raise if the user named a column that is not there."""
        value = self.take(*self._names(role))
        if value is None and self._named(role) and not self.has(role):
            raise self.missing(role)
        return value

    def has(self, role: str) -> bool:
        """Return whether the record has a column for this role, even if it is null."""
        return any(name.lower() in self._spellings for name in self._names(role))

    def _named(self, role: str) -> str | None:
        same = {"response": self.named.answer, "answer": self.named.response}
        return getattr(self.named, role) or same.get(role)

    def _names(self, role: str) -> Sequence[str]:
        return [name] if (name := self._named(role)) else COLUMNS[role]

    def layout(self, keeps_rest: bool) -> str:
        touched = {name.partition(".")[0].lower() for name in self.used}
        rest = [key for key, value in self.rest.items() if key.lower() not in touched and not is_missing(value)]
        label = "for the reward" if keeps_rest else "not used"
        return ", ".join(self.used) + (f" ({label}: {', '.join(sorted(rest)[:12])})" if rest else "")

    def missing(self, role: str, *also: str, hint: str = "") -> InputError:
        if self.has(role):
            return InputError(f"{self.place}: the {role} is null.")
        names = [name for role in (role, *(() if self._named(role) else also)) for name in self._names(role)]
        return InputError(
            f"{self.place}: no {role} in {', '.join(names)}. The row's columns are {list(self.record.values)[:30]}. "
            f"Name the right one with data.columns.{role}, or reshape the rows with data.transform.{hint}"
        )

    def conversation(self) -> str | Messages | None:
        value = None if self.named.prompt else self.find("messages")
        return None if value is None else text_or_messages(value, "the conversation", self.place)

    def prompt(self) -> str | Messages | None:
        if self.named.messages or (value := self.find("prompt")) is None:
            return None
        prompt = text_or_messages(value, "the prompt", self.place)
        return self._alpaca(prompt) if self.used[-1].lower() == "instruction" and isinstance(prompt, str) else prompt

    def _alpaca(self, instruction: str) -> str | Messages:
        if (detail := self.take("input", "context")) is not None:
            parts = (instruction, as_text(detail, "the input", self.place))
            instruction = "\n\n".join(part for part in parts if part.strip())
        if isinstance(history := self.take("history"), str) and history.strip():
            history = parsed(history, "the history", self.place)
        if not history:
            return instruction
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{self.place}: the history must be a list of [instruction, output] pairs.")
        texts = [*(text for pair in history for text in pair), instruction]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return text_or_messages(turns, "the history", self.place)

    def template_kwargs(self) -> dict[str, Any]:
        """Return the row's own arguments for the chat template."""
        given = self.peek("chat_template_kwargs")
        if isinstance(given, str) and given.strip():
            given = parsed(given, "chat_template_kwargs", self.place)
        if not isinstance(given or {}, dict):
            raise InputError(f"{self.place}: chat_template_kwargs must be an object, not {str(given)[:40]!r}.")
        kwargs = {str(key): value for key, value in (given or {}).items() if not is_missing(value)}
        for name in _OWN_ARGUMENTS.intersection(kwargs):
            raise InputError(f"{self.place}: chat_template_kwargs cannot set {name}, because Windlass sets it.")
        if (thinks := self.peek(*self._names("enable_thinking"))) not in (None, ""):
            kwargs["enable_thinking"] = as_flag(thinks, self.used[-1], self.place)
        elif self.named.enable_thinking and not self.has("enable_thinking") and "." not in self.named.enable_thinking:
            raise self.missing("enable_thinking")
        return kwargs

    def refuse_media(self) -> None:
        """Refuse a row that has images, video or audio, since its text alone would teach something different."""
        for key, value in self.rest.items():
            is_empty = is_missing(value) or (isinstance(value, str | list | dict) and value in ("", "[]", [], {}))
            if key.strip().lower() in _MEDIA_COLUMNS and not is_empty:
                raise InputError(
                    f"{self.place}: the row has the column {key}. {NO_MEDIA} "
                    "To train without it, remove the column with data.transform."
                )

    def response(self, value: Any, what: str, prompt: str | Messages | None) -> str | Messages:
        """Return a response as text or messages. After a prompt that is text, JSON is not parsed as messages."""
        return text_or_messages(value, what, self.place, may_parse=not isinstance(prompt, str))
