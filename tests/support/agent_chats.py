"""An `AgentChat` for each of TRL's chat templates, and completions for it to read."""

from functools import cache

from framework.agents.chat import AgentChat
from framework.data.chat.render import Chat
from framework.data.rows import Row
from framework.sampling import Completion
from tests.support.templates import TEMPLATES, tokenizer_for

ROW = Row("row", "")
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", '<|"|>')
# One template for each format, and one that knows no tools.
FAMILIES = {
    "smollm2": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "llama3_1": "llama3",
    "glm4moe": "glm",
    "gptoss": "gpt-oss",
    "gemma4": "gemma4",
}


def tokenizer_named(name, tags="added"):
    """Return a tokenizer in which the template's tags are added tokens, special tokens or plain text."""
    template = TEMPLATES[name].read_text()
    tokenizer, used = tokenizer_for(template), [tag for tag in TAGS if tag in template and tags != "plain"]
    tokenizer.add_tokens(used, special_tokens=tags == "special")
    return tokenizer


@cache
def chat_named(name, tags="added"):
    """Return the `AgentChat` and its tokenizer."""
    tokenizer = tokenizer_named(name, tags)
    return AgentChat(Chat(tokenizer, {}, None)), tokenizer


def completion(ids, finish_reason="eos"):
    return Completion(ids, [0.0] * len(ids), finish_reason)


def sampled(tokenizer, text, finish_reason="eos"):
    return completion(tokenizer.encode(text, add_special_tokens=False), finish_reason)
