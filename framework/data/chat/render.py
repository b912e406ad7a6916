"""Renders a row as the text that the model reads, and finds the stretches of it that are trained."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.chat.marks import Layout, lay_out, losses
from framework.data.chat.screening import Screen
from framework.data.chat.specials import Specials, start_ids
from framework.data.chat.template import SHIELD, TAG, WORD, Template
from framework.data.chat.turns import Turn, TurnFinder
from framework.data.messages import (
    PREFILL,
    REASONING_KEYS,
    Messages,
    as_messages,
    as_text,
    reasoning_of,
    training_flag,
)
from framework.data.rows import Row
from framework.errors import InputError, brief

log = logging.getLogger("windlass")

Changes = list[str]  # how a row was changed, in phrases for a Tally
TOOLS_IN_MESSAGES = "the chat template knows no tools, so they are written into the messages"


def set_chat_template(tokenizer: Any, choice: str | None) -> None:
    """Apply `model.chat_template`. It lives in the tokenizer, so the exported model carries it."""
    if choice is None:
        return
    if choice == "none":
        tokenizer.chat_template = None
    elif "{{" in choice or "{%" in choice:
        tokenizer.chat_template = choice
    else:
        try:
            tokenizer.chat_template = Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"model.chat_template is not a template or a readable file. {brief(error)}") from None


class Rendered(NamedTuple):
    """A text in which `Specials` has disguised the special tokens that are to stay text."""

    text: str
    turns: list[Turn]
    messages: Messages | None = None  # None if the row gave the text itself
    prefill: str = ""


class Chat:
    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any], system_prompt: str | None, specials_as_text: bool = False
    ) -> None:
        if template_kwargs and not tokenizer.chat_template:
            raise InputError("model.chat_template_kwargs is set, but there is no chat template.")
        self.tokenizer, self._system_prompt = tokenizer, system_prompt
        self.has_template = bool(tokenizer.chat_template)
        self.specials, self.template = Specials(tokenizer), Template(tokenizer, template_kwargs)
        self._screen = Screen(tokenizer, self.template, self.specials, specials_as_text)
        self._start_ids = start_ids(tokenizer)
        self._written_roles: set[tuple[str, ...]] = set()
        for name in template_kwargs:
            if not self.template.mentions(name):
                log.warning("The chat template does not mention %s, which model.chat_template_kwargs sets.", name)

    def is_plain(self, row: Row) -> bool:
        return row.is_plain or not self.has_template

    def missing_start(self, row: Row, ids: list[int]) -> list[int]:
        """Return the start tokens that have to go before these ids. A chat template writes its own."""
        return self._start_ids if self.is_plain(row) and ids[: len(self._start_ids)] != self._start_ids else []

    def end_ids(self, declared: frozenset[int]) -> frozenset[int]:
        """Return the declared end tokens and the one that ends a turn, which a base model's files may not declare."""
        after = self.tokenizer.encode(self.template.closing if self.has_template else "", add_special_tokens=False)
        return declared if declared & set(after) else declared | (self.specials.ids & set(after[:1]))

    def prompt(self, row: Row, changes: Changes) -> Rendered:
        """Render a row's prompt for the model to continue."""
        if (text := self._given_text(row, changes)) is not None:
            return Rendered(text, [])
        (messages,) = self._conversations(row, changes)
        last = messages[-1]
        if last["role"] != "assistant":
            return Rendered(self.prompt_text(row, messages, changes), [], messages)
        prefill = last["content"]
        if not reasoning_of(last) and (self.template.tags.search(prefill) or not prefill):
            # The template would take an open <think> for an answer, and close an empty one before it.
            text = self.prompt_text(row, messages[:-1], changes)
            if (opened := TAG.match(prefill.lstrip())) and text.rstrip().endswith(opened[0]):
                text = text.rstrip().removesuffix(opened[0])
        else:
            text = self.prompt_text(row, [*messages[:-1], last | {"content": WORD}], changes, as_prompt=False)
            text = text.rpartition(WORD)[0]
        return Rendered(text + prefill, [], messages, prefill)

    def responses(self, row: Row, changes: Changes, *, as_served: bool = False) -> list[Rendered]:
        """Render the prompt with each response.

        With `as_served`, reasoning that the template strips is not restored.
        """
        if (start := self._given_text(row, changes)) is not None:
            return [self._continued(row, start, response, changes) for response in row.responses]
        prompt, *responses = self._conversations(row, changes)
        return [self._conversation(row, prompt, response, changes, as_served) for response in responses]

    def _given_text(self, row: Row, changes: Changes) -> str | None:
        """Return the prompt if it is a text that goes to the model without the template."""
        system = row.system or self._system_prompt
        if self.is_plain(row):
            if not all(isinstance(part, str) for part in (row.prompt, *row.responses)) or row.tools:
                raise InputError(
                    f"{row.place}: the row is a list of messages, but the model has no chat template. "
                    "Give one with model.chat_template=FILE.jinja, or use plain text."
                )
            if row.template_kwargs:
                changes.append("no chat template is used, so the row's arguments for one have no effect")
            return self._screen.text(f"{system}\n\n{row.prompt}" if system else str(row.prompt), "user", changes)
        (first, *others) = as_messages(row.prompt, "user") or [{"role": "", "content": ""}]
        text = first["content"]
        if others or first["role"] != "user" or self._screen.specials_as_text or not self.template.has_written(text):
            return None
        if system or row.tools:
            raise InputError(
                f"{row.place}: the prompt is already in the chat template's form, so a system prompt or tools "
                "cannot be added. Leave them out, or give the prompt as messages."
            )
        changes.append("the prompt is already in the chat template's form, so the template is not applied again")
        start = self.tokenizer.bos_token or ""
        return start + text if self.template.opening.startswith(start) and not text.startswith(start) else text

    def _continued(self, row: Row, start: str, response: str | Messages, changes: Changes) -> Rendered:
        (first, *others) = as_messages(response or "", "assistant")
        if others or first["role"] != "assistant" or "tool_calls" in first or reasoning_of(first):
            raise InputError(f"{row.place}: after a prompt in the chat template's form, the response has to be text.")
        said, closing = first["content"], "" if self.is_plain(row) else self.template.closing
        if self.is_plain(row) and said.rstrip().endswith(tuple(self.specials.texts)):
            said = said.rstrip()  # drop the line break that a template writes after its end token
        if closing and (ending := TAG.search(closing)) and said.rstrip().endswith(ending[0]):
            said = said.rstrip().removesuffix(ending[0])
        text = start + self._screen.text(said, "assistant", changes)
        size = len(text) + len(closing)
        return Rendered(text + closing, [Turn(start=len(start), end=len(text), limit=size, closed=size)])

    def _conversations(self, row: Row, changes: Changes) -> list[Messages]:
        """Return the prompt and then each response, as messages that the template can write."""
        parts = [row.prompt_messages(self._system_prompt), *(as_messages(text, "assistant") for text in row.responses)]
        for name in row.template_kwargs:
            if not self.template.mentions(name):
                changes.append(f"the chat template does not mention {name[:40]}, which the row sets")
        screened = [[self._screen.message(message, changes) for message in part] for part in parts]
        written, took_tags = self.template.rewritten(screened, row.tools)
        if took_tags:
            changes.append(TOOLS_IN_MESSAGES)
        return written

    def render(self, row: Row, messages: Messages, as_prompt: bool) -> str:
        """Render messages that came from `Template.rewritten`, with the row's tools and template arguments."""
        tools = {"tools": row.tools} if row.tools and self.template.writes_tools else {}
        try:
            text = self.template.render(messages, row.template_kwargs | tools, as_prompt)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{row.place}: the chat template failed. {brief(error)}") from None
        return as_text(self.specials.unescaped(text), "the conversation", row.place)

    def _lay_out(self, row: Row, messages: Messages, text: str, as_prompt: bool) -> Layout:
        return lay_out(messages, text, self.template.tags, lambda marked: self.render(row, marked, as_prompt))

    def prompt_text(self, row: Row, messages: Messages, changes: Changes, as_prompt: bool = True) -> str:
        """Render messages as `render` does, and refuse them if the template leaves one out."""
        text, roles = self.render(row, messages, as_prompt), tuple(message["role"] for message in messages)
        # Most prompts are a message or two of plain text, and these need no second rendering.
        is_simple = len(messages) <= 2 and all(len(m) == 2 and m["content"].strip() in text for m in messages)
        if not (is_simple and roles in self._written_roles):
            changes += losses(
                self._lay_out(row, messages, text, as_prompt),
                messages,
                set() if as_prompt else {len(messages) - 1},
                row.place,
            )
            self._written_roles.update([roles] if is_simple else [])
        return text

    def _conversation(
        self, row: Row, prompt: Messages, response: Messages, changes: Changes, as_served: bool
    ) -> Rendered:
        messages = [*prompt, *response]
        flags = {n: training_flag(messages[n], row.place) for n in range(len(messages))}
        trained = {n for n in range(len(prompt), len(messages)) if messages[n]["role"] == "assistant"}
        if any(flag and n not in trained for n, flag in flags.items()):
            changes.append("a flag asks to train a message that is not the assistant's response, and is not followed")
        trained -= {n for n, flag in flags.items() if flag is False}
        layout = self._lay_out(row, messages, self.render(row, messages, False), False)
        last = len(messages) - 1
        if not as_served and last in trained and any(part.message == last for part in layout.lost):
            messages, layout = self._with_last_reasoning(row, messages) or (messages, layout)
        changes += losses(layout, messages, trained, row.place)
        if any(self.template.doubles_reasoning(messages[index]) for index in trained):
            changes.append("the chat template writes its own </think> before the reasoning in a trained turn's text")
        if not layout.is_exact:
            changes.append(
                "the chat template's own text depends on what is said, so check the trained tokens in inspect"
            )
        finder = TurnFinder(
            layout, messages, partial(self.render, row), self.specials.texts, bool(self.template.closing)
        )
        return Rendered(layout.text, list(finder.turns(trained)), messages)

    def _with_last_reasoning(self, row: Row, messages: Messages) -> tuple[Messages, Layout] | None:
        """Restore the reasoning that the template strips from the last turn, and return the new messages and layout.

        Return None unless the result is exactly what the model would write after the generation prompt.
        """
        *earlier, last = messages
        content = last["content"]
        if (reasoning := reasoning_of(last)) and self.template.mentions("</think>") and PREFILL not in last:
            content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
            last = {key: value for key, value in last.items() if key not in REASONING_KEYS}
        if not earlier or not (tags := set(self.template.tags.findall(content))):
            return None

        def shielded(text: str) -> str:
            return self.template.tags.sub(lambda tag: tag[0][0] + SHIELD + tag[0][1:], text)

        prefill = {PREFILL: len(shielded(content[: last[PREFILL]]))} if PREFILL in last else {}
        messages = [*earlier, last | prefill | {"content": shielded(content)}]
        layout = self._lay_out(row, messages, self.render(row, messages, False), False)
        turn = layout.text[max((p.end for p in layout.places if p.part.message < len(earlier)), default=0) :]
        follows_prompt = "".join(layout.text.split()).startswith("".join(self.render(row, earlier, True).split()))
        is_whole = all(part.message < len(earlier) for part in layout.lost)
        is_alike = all(turn.count(tag) == content.count(tag) for tag in tags)
        return (messages, layout) if follows_prompt and is_whole and is_alike else None
