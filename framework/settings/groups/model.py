"""The settings of the model that is trained."""

from typing import Any, Literal

from framework.settings.types import Count, Group, Natural, Positive, Revision, Text, Texts, setting


class LoraSettings(Group):
    """LoRA, for the actor and the critic."""

    rank: Natural = setting(
        0, "The adapter's rank, such as 16. With 0 and no adapter to continue from, all weights are trained."
    )
    alpha: Positive | None = setting(None, "The adapter's output is scaled by alpha / rank. null means 32.")
    target_modules: Texts = setting(
        None,
        "The layers that get an adapter, such as [q_proj,v_proj]. null means every linear layer but the output head.",
    )
    path: Text | None = setting(
        None,
        "A peft adapter to continue from, as a folder or a Hub name. It brings its own rank, alpha and target modules.",
    )
    revision: Revision | None = setting(None, "The branch, tag or commit of that adapter on the Hub.")

    @property
    def is_on(self) -> bool:
        return self.rank > 0 or self.path is not None


class ModelSettings(Group):
    """The model that is trained."""

    path: Text | None = setting(None, "The model to start from, as a Hub name or a folder.")
    revision: Revision | None = setting(
        None,
        "The branch, tag or commit of a model on the Hub. null means main. A resumed run keeps the commit that it "
        "began with.",
    )
    dtype: Literal["auto", "bf16", "fp32"] = setting(
        "auto",
        "The precision of the forward and backward passes. auto takes bf16 where the device supports it. Trained "
        "weights and optimizer state are always fp32.",
    )
    export_dtype: Literal["source", "fp32"] = setting(
        "source",
        "The precision of the saved model. source is that of model.path, and fp32 keeps the trained weights exactly.",
    )
    chat_template: Text | None = setting(
        None, "A .jinja file, the text of a template, or `none` to use no template. null means the model's own."
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Arguments for the chat template, such as {enable_thinking: false}."
    )
    max_position_embeddings: Count | None = setting(
        None,
        "Another context length, for a model with rotary position embeddings. null keeps that of the model's config.",
    )
    trust_remote_code: bool = setting(
        False, "Allow code that comes with a model to run. It applies to every model of the run."
    )
    fast_path: bool = setting(
        True,
        "Pack sequences without padding, and use Windlass's own attention and KV cache. false trains on padded "
        "batches, and samples with the model's own forward pass and cache, which is slower.",
    )
    compile: bool | Literal["auto"] = setting(
        "auto",
        "Compile the transformer blocks with torch.compile. auto does so on CUDA and XPU, for models of 100M "
        "parameters or more.",
    )
    lora: LoraSettings
