"""The driver's side of a reward model: the ids that it reads, and the score taken from its logits."""

from collections.abc import Sequence

from torch import Tensor

from framework.batch import Batch
from framework.errors import InputError, RunError, brief
from framework.prompts import Prompt
from framework.settings import RewardModelSettings
from framework.sources import ModelSource


class ClassifierCodec:
    def __init__(self, source: ModelSource, settings: RewardModelSettings) -> None:
        if not source.is_classifier():
            raise InputError(f"{source} is not a sequence-classification model, so it has no trained score head.")
        self.source = source
        self._output = settings.output
        self._label = _label_index(source, settings.label)
        self._tokenizer = source.tokenizer()
        self._tokenizer.truncation_side = "left"
        self._limit_tokens = min(self._tokenizer.model_max_length, source.context_tokens() or 2**31)

    def encode(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> tuple[Batch, int]:
        """The texts in the model's own tokens, and how many lost their beginning to its context.

        Each text is a prompt with one placeholder for a response, so a per-token column holds one value per text.
        """
        texts, truncated = [], 0
        for prompt, response in zip(prompts, responses, strict=True):
            text, is_templated = self._text(prompt, response)
            ids = self._tokenizer.encode(text, add_special_tokens=not is_templated, verbose=False)
            if len(ids) > self._limit_tokens:
                truncated += 1
                ids = self._tokenizer.encode(
                    text, add_special_tokens=not is_templated, truncation=True, max_length=self._limit_tokens
                )
            texts.append(ids)
        return Batch.of(texts, [[[0]]] * len(texts)), truncated

    def scores(self, logits_SL: Tensor) -> list[float]:
        if not logits_SL.isfinite().all():
            raise RunError(f"{self.source} gave a score that is not finite. Try model.dtype=fp32.")
        if self._output == "probability":
            logits_SL = logits_SL.sigmoid() if logits_SL.shape[1] == 1 else logits_SL.softmax(-1)
        return logits_SL[:, self._label].tolist()

    def _text(self, prompt: Prompt, response: str) -> tuple[str, bool]:
        if self._tokenizer.chat_template:
            messages = prompt.messages or [{"role": "user", "content": prompt.text}]
            try:
                conversation = [*messages, {"role": "assistant", "content": response}]
                return self._tokenizer.apply_chat_template(conversation, tokenize=False), True
            except Exception as error:  # a template is a program, and can raise anything
                raise InputError(f"{prompt.row.place}: the template of {self.source} failed. {brief(error)}") from None
        if prompt.messages is None:
            return prompt.text + response, False
        return "\n\n".join([*(message.get("content", "") for message in prompt.messages), response]), False


def _label_index(source: ModelSource, label: int | str | None) -> int:
    id2label = source.config().id2label
    if label is None and len(id2label) == 1:
        return 0
    for index, name in id2label.items():
        if label == index or (isinstance(label, str) and label.lower() == name.lower()):
            return int(index)
    raise InputError(f"reward.model.label={label}: set it to a name or index of {source}, which has {id2label}.")
