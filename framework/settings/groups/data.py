"""The settings of the data."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from framework.settings.types import BelowOne, Count, Group, Positive, Revision, Text, Texts, as_list, setting


class ColumnSettings(Group):
    """The names of your columns, where they are not the usual ones. `a.b` is the key b in the column a."""

    prompt: Text | None = setting(
        None, "The column with the prompt. null recognises it by its name, as for all the columns below."
    )
    messages: Text | None = setting(None, "The column with a conversation, as a list of messages.")
    answer: Text | None = setting(
        None, "The column with the correct answer, which reward functions get as `ground_truth`."
    )
    response: Text | None = setting(None, "The column with the response that SFT trains on.")
    chosen: Text | None = setting(None, "The column with the preferred response of a pair.")
    rejected: Text | None = setting(None, "The column with the other response of a pair.")
    text: Text | None = setting(None, "The column with a document, for pre-training.")
    enable_thinking: Text | None = setting(
        None, "The column that gives the chat template each row's `enable_thinking`."
    )


class DataSettings(Group):
    """The training and validation rows."""

    train_files: Texts = setting(
        None,
        "The training data: a file, a folder, a glob pattern, hub:OWNER/NAME[:CONFIG][@SPLIT], or a list of these.",
    )
    val_files: Texts = setting(None, "The validation data, in the same forms.")
    val_share: BelowOne = setting(
        0.0, "The share of the training prompts to hold out for validation, instead of giving data.val_files."
    )
    revision: Revision | dict[str, Revision] | None = setting(
        None, "The branch, tag or commit of a data set on the Hub. For several data sets, give {OWNER/NAME: REVISION}."
    )
    weights: Annotated[tuple[Positive, ...], BeforeValidator(as_list)] = setting(
        [],
        "One weight for each entry of data.train_files, which sets that entry's share of the trained rows. Without "
        "weights, the entries are concatenated.",
    )
    max_rows: Count | None = setting(None, "Train on at most this many rows. null means all.")
    max_val_rows: Count | None = setting(None, "Validate on at most this many rows. null means all.")
    rows_per_step: Count = setting(
        32,
        "The batch size: the rows in one step, over all devices. In RL a row is a prompt, which is sampled "
        "rollout.samples_per_prompt times.",
    )
    max_prompt_tokens: Count = setting(1024, "The longest prompt in RL, with its chat template.")
    long_prompts: Literal["error", "drop", "truncate"] = setting(
        "error", "What to do with a longer prompt: stop with an error, drop the row, or truncate it and keep its end."
    )
    max_tokens: Annotated[int, Field(strict=True, ge=2)] = setting(
        1024,
        "The longest prompt and response together in SFT, DPO and reward modelling. In pre-training, the length of a "
        "packed row.",
    )
    long_rows: Literal["truncate", "drop", "error"] = setting(
        "truncate",
        "What to do with a row over data.max_tokens: truncate it and keep its beginning, drop it, or stop with an "
        "error.",
    )
    max_row_mib: Annotated[float, Field(strict=True, gt=0, le=1024)] = setting(
        16.0, "A row that is larger than this many MiB is refused."
    )
    shuffle: bool = setting(True, "Shuffle the rows anew in each epoch.")
    system_prompt: str | None = setting(None, "A system message for the rows that have none of their own.")
    special_tokens_as_text: bool = setting(
        False, "If a message contains the text of a special token, encode it as ordinary text instead of as that token."
    )
    transform: Text | None = setting(
        None, "A function that changes or filters each row as it is read, as file.py:name or package.module:name."
    )
    text_documents: Literal["file", "line"] = setting(
        "file", "In pre-training, whether a text file is one document (file) or has a document on each line (line)."
    )
    cache_dir: Text | None = setting(
        None,
        "The folder that caches parsed and tokenised rows. null means $WINDLASS_CACHE_DIR, or else ~/.cache/windlass.",
    )
    columns: ColumnSettings

    @property
    def has_validation(self) -> bool:
        return bool(self.val_files or self.val_share)
