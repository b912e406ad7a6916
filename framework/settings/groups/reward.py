"""The settings of reward functions and reward models."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from framework.settings.types import (
    Count,
    Group,
    Natural,
    NonNegative,
    Revision,
    Seconds,
    Text,
    Weight,
    as_list,
    setting,
)

RESERVED_REWARD_NAMES = frozenset({"function", "model", "overlong", "reward"})  # the logs use them already


class RewardModelSettings(Group):
    """A reward model, whose score is added to those of the functions."""

    path: Text | None = setting(None, "A sequence-classification model, as a Hub name or a folder.")
    revision: Revision | None = setting(None, "The branch, tag or commit of that model on the Hub.")
    label: Natural | Text | None = setting(
        None, "The name or index of the label that gives the score. It is needed if the model has several."
    )
    output: Literal["logit", "probability", "standardised"] = setting(
        "logit",
        "Which number is the score. standardised is the logit, shifted and scaled by the statistics that "
        "recipe=reward_model stored with the model.",
    )
    weight: Weight = setting(1.0, "The factor on the model's score.")
    tokens_per_micro_batch: Count | Literal["auto"] = setting(
        "auto", "The tokens in one forward pass on one device. auto takes the fastest size that fits."
    )


class RewardTerm(Group):
    function: Text
    weight: Weight = 1.0
    kwargs: dict[str, Any] = Field(default_factory=dict)


def named_terms(value: Any) -> Any:
    """Name each entry of a list after its function, with a number where that name is taken."""
    if isinstance(value, dict):
        return {name: {"function": term} if isinstance(term, str) else term for name, term in value.items()}
    terms: dict[str, Any] = {}
    for entry in as_list(value):
        term = entry if isinstance(entry, dict) else {"function": entry}
        name = stem = str(term.get("function")).rpartition(":")[2]
        number = 1
        while name in terms or name in RESERVED_REWARD_NAMES:
            number += 1
            name = f"{stem}_{number}"
        terms[name] = term
    return terms


class RewardSettings(Group):
    """How responses are scored. The reward is the weighted sum of all functions and the reward model."""

    function: Text | None = setting(
        None,
        "A built-in such as gsm8k or math, or your own as file.py:name or package.module:name. If no reward is set at"
        " all, each row's data_source picks a built-in.",
    )
    weight: Weight = setting(1.0, "The factor on the score of reward.function.")
    kwargs: dict[str, Any] = setting({}, "Further keyword arguments for reward.function.")
    functions: Annotated[dict[str, RewardTerm], BeforeValidator(named_terms)] = setting(
        None,
        "More reward functions: a list of them, or a mapping such as {NAME: {function: ..., weight: 1.0, kwargs: {}}}.",
    )
    timeout_s: Seconds = setting(60.0, "The seconds that a function may take for one sample.")
    on_error: Literal["stop", "skip"] = setting(
        "stop", "What to do when a function fails or times out: stop the run, or skip that sample and count it."
    )
    max_failed_steps: Count | None = setting(
        None,
        "End the run after this many steps in a row in which no sample got a score. null means "
        "run.max_skipped_updates.",
    )
    retries: Annotated[int, Field(strict=True, ge=0, le=20)] = setting(
        0, "How many more times to call a function that raised an error."
    )
    retry_pause_s: Seconds = setting(1.0, "The seconds before the first retry. Each later pause is twice as long.")
    keep_special_tokens: bool = setting(
        False, "Leave special tokens in the text that your functions get. End and padding tokens are always removed."
    )
    processes: Count = setting(
        2, "The processes that run each function. A function that is not async handles one call at a time in each."
    )
    concurrency: Annotated[int, Field(strict=True, ge=1, le=512)] = setting(
        32, "How many calls of an async function run at once."
    )
    overlong_tokens: Natural = setting(
        0,
        "DAPO's overlong buffer. A response that reaches into the last so many tokens of rollout.max_new_tokens gets "
        "a penalty that grows linearly. 0 turns that off.",
    )
    overlong_penalty: NonNegative = setting(1.0, "That penalty for a response of the full length.")
    model: RewardModelSettings

    @property
    def is_by_source(self) -> bool:
        """Return whether no reward is given, so that each row's data source has to pick a built-in."""
        return self.function is None and not self.functions and self.model.path is None

    @property
    def terms(self) -> dict[str, RewardTerm]:
        function = "by_source" if self.is_by_source else self.function
        first = {"function": RewardTerm(function=function, weight=self.weight, kwargs=self.kwargs)} if function else {}
        return first | self.functions

    def key_of(self, term: str) -> str:
        return f"reward.functions.{term}.function" if term in self.functions else "reward.function"
