"""From rows to prompt token ids, and from sampled ids back to text. Training and validation share all of it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.errors import InputError, brief
from framework.rows import Messages, Row
from framework.settings import DataSettings, ModelSettings

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class Prompt:
    row: Row
    messages: Messages | None  # None: the model continues plain text
    text: str
    ids: list[int]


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


class PromptEncoder:
    def __init__(self, tokenizer: Any, model: ModelSettings, data: DataSettings) -> None:
        if model.chat_template_kwargs and not tokenizer.chat_template:
            raise InputError("model.chat_template_kwargs is set, but there is no chat template.")
        self._tokenizer = tokenizer
        self._template_kwargs = model.chat_template_kwargs
        self._data = data
        for name in self._template_kwargs:
            if name not in str(tokenizer.chat_template):
                log.warning("The chat template does not mention %s, which model.chat_template_kwargs sets.", name)
        # What the tokenizer puts before a text. What it puts after one, an end token, must not close a prompt.
        bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self._start_ids = dressed[: dressed.index(bare[0])] if bare else []

    def encode(self, rows: Sequence[Row], limit_tokens: int, limit_reason: str) -> list[Prompt]:
        if not rows:
            return []
        rendered = [self._render(row) for row in rows]
        self._require_prompt_is_used(rows[0])
        encoded = self._tokenizer([text for _, text in rendered], add_special_tokens=False, verbose=False)["input_ids"]
        prompts = []
        for row, (messages, text), ids in zip(rows, rendered, encoded, strict=True):
            if not ids:
                raise InputError(f"{row.place}: the prompt comes out as no tokens.")
            # A chat template writes its own start token.
            prompts.append(Prompt(row, messages, text, ids if messages else self._with_start(ids)))
        return self._within(prompts, limit_tokens, limit_reason)

    def _require_prompt_is_used(self, row: Row) -> None:
        prompts: list[str | Messages] = ["one", "two"]
        if not isinstance(row.prompt, str):
            prompts = [[*row.prompt[:-1], row.prompt[-1] | {"content": text}] for text in prompts]
        if len({self._render(replace(row, prompt=prompt))[1] for prompt in prompts}) == 1:
            raise InputError(
                f"{row.place}: the chat template leaves the prompt out. It has to write the content of its `messages`. "
                "Check model.chat_template, and the role of the last message."
            )

    def _with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start_ids)] == self._start_ids else self._start_ids + ids

    def _render(self, row: Row) -> tuple[Messages | None, str]:
        system = self._data.system_prompt
        if not self._tokenizer.chat_template:
            if not isinstance(row.prompt, str):
                raise InputError(
                    f"{row.place}: the prompt is a list of messages, but the model has no chat template. "
                    "Give one with model.chat_template=FILE.jinja, or use plain text prompts."
                )
            return None, f"{system}\n\n{row.prompt}" if system else row.prompt
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return messages, self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._template_kwargs
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{row.place}: the chat template failed. {brief(error)}") from None

    def _within(self, prompts: list[Prompt], limit: int, reason: str) -> list[Prompt]:
        long = [prompt for prompt in prompts if len(prompt.ids) > limit]
        if not long:
            return prompts
        places = "; ".join(f"{prompt.row.place} ({len(prompt.ids)} tokens)" for prompt in long[:5])
        found = f"{len(long)} of {len(prompts)} prompts are over {limit} tokens ({reason}): {places}"
        found += " ..." if len(long) > 5 else "."
        if self._data.long_prompts == "error":
            raise InputError(f"{found} Change the limit, or set data.long_prompts=drop or truncate.")
        if self._data.long_prompts == "truncate":
            log.warning("%s Their beginnings are cut.", found)
            return [self._truncated(prompt, limit) if len(prompt.ids) > limit else prompt for prompt in prompts]
        if len(long) == len(prompts):
            raise InputError(f"{found} Dropping them would leave none.")
        log.warning("%s They are dropped.", found)
        return [prompt for prompt in prompts if len(prompt.ids) <= limit]

    def _truncated(self, prompt: Prompt, limit: int) -> Prompt:
        start = prompt.ids[:1] if prompt.ids[0] == self._tokenizer.bos_token_id and limit > 1 else []
        ids = start + prompt.ids[len(start) - limit :]
        return replace(prompt, ids=ids, text=self._tokenizer.decode(ids))


def response_text(tokenizer: Any, prompt: Prompt, ids: list[int]) -> str:
    """A response as rewards and people read it, without special tokens."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    if prompt.messages is None:
        # Some tokenizers drop a leading space, which a continuation of plain text needs.
        before, whole = decode(prompt.ids[-4:]), decode(prompt.ids[-4:] + ids)
        if whole.startswith(before):
            return whole[len(before) :]
    return decode(ids)
