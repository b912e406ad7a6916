"""The settings of sampling, in training and in validation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from framework.settings.types import (
    Count,
    Gibibytes,
    Group,
    NonNegative,
    Positive,
    Texts,
    TopK,
    TopP,
    setting,
)


class RolloutSettings(Group):
    """How responses are sampled during RL."""

    backend: Literal["auto", "native", "vllm"] = setting(
        "auto",
        "The inference engine. native is Windlass's own. auto takes vLLM on an accelerator if it is installed, and "
        "otherwise native.",
    )
    samples_per_prompt: Count = setting(8, "The responses sampled for each prompt, which is GRPO's group size.")
    max_new_tokens: Count = setting(512, "The longest response.")
    temperature: Positive = setting(1.0, "The sampling temperature.")
    top_p: TopP = setting(
        1.0, "Sample only from the likeliest tokens whose probabilities add up to this. 1 turns that off."
    )
    top_k: TopK = setting(0, "Sample only from this many of the likeliest tokens. 0 or -1 turns that off.")
    stop: Texts = setting([], "Strings that end a response. The string stays in the response.")
    cache_gib: Gibibytes | Literal["auto"] = setting(
        "auto",
        "The size of the KV cache on each device, in GiB. auto makes room for all of a step's sequences, or for as "
        "many as fit.",
    )
    tensor_parallel_size: Count = setting(1, "The devices that share one copy of the model in vLLM.")
    vllm: dict[str, Any] = setting({}, "Further arguments for vLLM's engine, such as {enforce_eager: true}.")
    max_staleness: Annotated[int, Field(strict=True, ge=0, le=1)] = setting(
        0,
        "0 is on-policy. With 1, the next step is sampled while this one trains, which needs a pool for the rollout "
        "in cluster.pools.",
    )
    max_log_prob_difference: Positive | None = setting(
        0.15,
        "The largest mean difference between the sampler's and the actor's log-probs. If a step exceeds it, the two "
        "are compared again with the same weights, and the run ends if they still differ. null turns the check off.",
    )

    @property
    def needing_vllm(self) -> str | None:
        """Return the first setting that requires vLLM, or None."""
        needs = {
            "rollout.backend=vllm": self.backend == "vllm",
            f"rollout.tensor_parallel_size={self.tensor_parallel_size}": self.tensor_parallel_size > 1,
            "rollout.vllm": bool(self.vllm),
        }
        return next((setting for setting, is_set in needs.items() if is_set), None)


class ValSettings(Group):
    """How responses are sampled during validation."""

    samples_per_prompt: Count = setting(
        1, "The responses sampled for each validation prompt. More than 1 also gives metrics such as pass@k."
    )
    temperature: NonNegative = setting(0.0, "The sampling temperature. 0 is greedy decoding.")
    top_p: TopP | None = setting(None, "null means rollout.top_p.")
    top_k: TopK | None = setting(None, "null means rollout.top_k.")
    max_new_tokens: Count | None = setting(None, "null means rollout.max_new_tokens.")
