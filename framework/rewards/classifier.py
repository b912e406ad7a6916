"""The driver's side of a reward model: the ids that it reads, and the score taken from its logits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from framework.batch import Batch
from framework.data.chat.specials import Specials, start_ids
from framework.errors import InputError, RunError, brief
from framework.models.sources import ModelSource
from framework.settings.schema import RewardModelSettings, Settings

if TYPE_CHECKING:  # workers need no data libraries
    from framework.data.prompts import Prompt

log = logging.getLogger("windlass")

_QUESTION, _REPLY = "\ue000question", "\ue000reply"  # stand-ins that no template writes


class ScoreScale(NamedTuple):
    """The mean and the standard deviation of a reward model's scores."""

    mean: float
    std: float

    @staticmethod
    def of(source: ModelSource) -> "ScoreScale | None":
        stored = _stored(source)
        return ScoreScale(stored["score_mean"], stored["score_std"]) if stored.get("score_std", 0) > 0 else None


def _stored(source: ModelSource) -> dict[str, Any]:
    return getattr(source.config(), "windlass", {})


def template_kwargs(settings: Settings, source: ModelSource) -> dict[str, Any]:
    """Return the user's arguments for the chat template, or else those that a reward model was trained with."""
    return settings.model.chat_template_kwargs or _stored(source).get("chat_template_kwargs", {})


def pad_id_for(source: ModelSource, tokenizer: Any) -> int | None:
    """Return the pad token for a reward model made from this model. Without one, transformers cannot batch.

    A newly chosen one is not an end token if possible, so that the adapter gives the same scores on the base model,
    which has no pad token.
    """
    if (own := source.config().get_text_config().pad_token_id) is not None and 0 <= own < len(tokenizer):
        return own
    choices = (tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id, tokenizer.eos_token_id)
    ends = source.end_ids(tokenizer)
    return min((token for token in choices if token is not None), key=ends.__contains__, default=None)


def describe_reward_model(
    folder: Path, base: ModelSource, tokenizer: Any, settings: Settings, scale: ScoreScale | None
) -> None:
    """Record how a reward model was trained, in the config in `folder` and in the tokenizer to be saved beside it."""
    config = replace(base, folder=folder).config()
    config.get_text_config().pad_token_id = tokenizer.pad_token_id = pad_id_for(base, tokenizer)
    config.windlass = {} if scale is None else {"score_mean": scale.mean, "score_std": scale.std}
    config.windlass["chat_template_kwargs"] = template_kwargs(settings, base)
    config.save_pretrained(folder)
    tokenizer.model_max_length = min(settings.data.max_tokens, base.context_tokens() or 2**31)


class ClassifierCodec:
    def __init__(self, source: ModelSource, settings: RewardModelSettings, specials_as_text: bool = False) -> None:
        if not source.is_classifier():
            raise InputError(f"{source} is not a sequence-classification model, so it has no trained score head.")
        self.source = source
        self._output = settings.output
        scale = ScoreScale.of(source) if settings.output == "standardised" else ScoreScale(0.0, 1.0)
        if scale is None:
            raise InputError(f"reward.model.output=standardised: {source} has no stored scale. Use logit.")
        self._scale = scale
        self._template_kwargs = _stored(source).get("chat_template_kwargs", {})
        self._label = _label_index(source, settings.label)
        self._tokenizer = source.tokenizer()
        self._specials, self._specials_as_text = Specials(self._tokenizer), specials_as_text
        self._limit_tokens = min(self._tokenizer.model_max_length, source.context_tokens() or 2**31)
        self._has_warned = False

    def encode(
        self, prompts: Sequence["Prompt"], responses: Sequence[str], *, policy_has_template: bool = False
    ) -> tuple[Batch, int]:
        """Return a batch of the texts in the reward model's tokens, and how many were truncated at the start to fit.

        Each text is a prompt with one placeholder for a response, so a per-token column holds one value per text.
        """
        texts, truncated = [], 0
        for prompt, response in zip(prompts, responses, strict=True):
            text, is_templated = self._text(prompt, response, policy_has_template)
            ((ids, _),) = self._specials.encode([text], with_spans=False, with_ends=not is_templated)
            if len(ids) > self._limit_tokens:
                truncated += 1
                start = [] if is_templated else start_ids(self._tokenizer)
                ids = start + ids[len(start) - self._limit_tokens :]
            texts.append(ids)
        return Batch.of(texts, [[[0]]] * len(texts)), truncated

    def scores(self, logits_SL: Tensor) -> list[float]:
        if not logits_SL.isfinite().all():
            raise RunError(f"{self.source} gave a score that is not finite. Try model.dtype=fp32.")
        if self._output == "probability":
            logits_SL = logits_SL.sigmoid() if logits_SL.shape[1] == 1 else logits_SL.softmax(-1)
        return ((logits_SL[:, self._label] - self._scale.mean) / self._scale.std).tolist()

    def _text(self, prompt: "Prompt", response: str, policy_has_template: bool) -> tuple[str, bool]:
        """Return what the model reads, and whether its template wrote that. A prefill and its response are one turn."""
        has_template, response = bool(self._tokenizer.chat_template), self._screened(response, "assistant")
        messages = prompt.messages and [
            m | {"content": self._screened(m["content"], m["role"])} for m in prompt.messages
        ]
        if messages is None and policy_has_template:  # the prompt is in the form of that template already
            if has_template and (ending := self._ending_for(prompt)) is not None:
                return prompt.text + response + ending, True
            self._warn_of_foreign_form(prompt)
        if messages is None and not has_template:
            return prompt.text + response, False
        messages = messages or [{"role": "user", "content": prompt.text.removesuffix(prompt.prefill)}]
        is_begun = messages[-1]["role"] == "assistant"
        turn = (messages[-1] if is_begun else {"role": "assistant"}) | {"content": prompt.prefill + response}
        conversation = [*(messages[:-1] if is_begun else messages), turn]
        if has_template:
            return self._render(prompt, conversation), True
        return "\n\n".join(message.get("content") or "" for message in conversation), False

    def _screened(self, text: str, role: str) -> str:
        """Disguise the special tokens that stay text for the policy too, since this model may have different ones."""
        is_text = role == "tool" or self._specials_as_text
        return self._specials.kept_as_text(text, is_result=role == "tool") if is_text else text

    def _render(self, prompt: "Prompt", conversation: list[dict[str, Any]]) -> str:
        row = prompt.row
        arguments = self._template_kwargs | row.template_kwargs | ({"tools": row.tools} if row.tools else {})
        try:
            return self._specials.unescaped(
                self._tokenizer.apply_chat_template(conversation, tokenize=False, **arguments)
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{row.place}: the template of {self.source} failed. {brief(error)}") from None

    def _ending_for(self, prompt: "Prompt") -> str | None:
        """Return what ends the assistant's turn, or None if the prompt's text is not in this model's form."""
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}]
        header, _, ending = self._render(prompt, turns).partition(_QUESTION)[2].partition(_REPLY)
        header = header.partition("<think>")[0].strip()  # some templates add empty reasoning to a finished turn
        return ending if header and header in prompt.text else None

    def _warn_of_foreign_form(self, prompt: "Prompt") -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s: the prompt is written in the policy's chat template, which %s does not share. It reads the "
                "template's marks as part of the text. Give such prompts as lists of messages.",
                prompt.row.place,
                self.source,
            )


def _label_index(source: ModelSource, label: int | str | None) -> int:
    id2label = source.config().id2label
    if label is None and len(id2label) == 1:
        return 0
    for index, name in id2label.items():
        if label == index or (isinstance(label, str) and label.lower() == name.lower()):
            return int(index)
    raise InputError(f"reward.model.label={label}: set it to a name or index of {source}, which has {id2label}.")
