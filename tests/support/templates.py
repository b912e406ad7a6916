"""The chat templates that TRL ships, with a byte-level tokenizer for each, and conversations to render with them."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import tokenizers
import transformers

from framework.data.chat.render import Chat
from framework.data.limits import Limit
from framework.data.readers.tally import Tally
from framework.data.responses import ResponseEncoder
from framework.data.rows import Row

_TRL = find_spec("trl")
TEMPLATES = {f.stem: f for f in sorted((Path(_TRL.origin).parent / "chat_templates").glob("*.jinja"))} if _TRL else {}
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+[|\uff5c]>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|<s>")
_LETTERS = {letter: n for n, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
# The end tokens that the models of these templates declare.
_ENDS = re.compile(
    r"<\|(im_end|eot_id|eot|return|call|END_OF_TURN_TOKEN|content_model_end_sampling)\|>|<turn\|>|<\|tool_response>"
    r"|<end_of_\w+>|<\uff5cend.of.sentence\uff5c>"
)


def end_tokens(template):
    ends = {found[0] for found in _ENDS.finditer(template)} | {"</s>"}
    if "<|observation|>" in template:  # GLM ends a turn by starting the next
        return ends | {"<|user|>", "<|observation|>"}
    return ends | ({"<|end|>"} if "<|end|>" in template and "<|return|>" not in ends else set())


def tokenizer_for(template, plain_tokens=()):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_LETTERS, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    backend.add_tokens(list(plain_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def sentencepiece_for(template, prepend_scheme):
    """Return a tokenizer that puts a space before a text, as SentencePiece does."""
    pieces = ["\u2581", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab"]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("a", "b")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def stretches(chat, row):
    """Return the row's text as (is trained, text) pairs, and how the row was changed."""
    end_ids = chat.end_ids(
        frozenset(chat.tokenizer.convert_tokens_to_ids(list(end_tokens(chat.tokenizer.chat_template))))
    )
    examples = list(ResponseEncoder(chat, end_ids, Limit(10**6, ""), "error").encode([row], tally := Tally()))
    if not examples:
        return [], list(tally.dropped)
    (example,) = examples
    ids = [*example.prompt_ids.tolist(), *example.responses[0].tolist()]
    runs = groupby(
        zip(ids, [False] * len(example.prompt_ids) + example.trained[0].tolist(), strict=True), lambda p: p[1]
    )
    return [(on, chat.tokenizer.decode([token for token, _ in run])) for on, run in runs], list(tally.changed)


def shown(template, messages, **fields):
    """Return the text of a conversation with the trained tokens in brackets, and how it was changed."""
    found, changes = stretches(Chat(tokenizer_for(template), {}, None), row_of(messages, **fields))
    return "".join(f"\u27e6{text}\u27e7" if on else text for on, text in found), changes


def row_of(messages, **fields):
    first = next(n for n, message in enumerate(messages) if message["role"] == "assistant")
    has_calls = any("tool_calls" in message for message in messages)
    return Row("row", messages[:first], (messages[first:],), tools=TOOLS if has_calls else None, **fields)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **keys):
    return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {}) | keys


def call(number, value):
    function = {"name": "lookup", "arguments": {"key": value, "count": number}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "name": "lookup", "content": content}


_PARAMETERS = {"key": {"type": "string", "description": "a key"}, "count": {"type": "integer", "description": "n"}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "OTHER0",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["key"]},
        },
    }
]

# Each word OWNn has to be trained, and no word OTHERn may be. SPAREn is untrained too, and a template may leave it out.
CONVERSATIONS = {
    "one turn": [user("OTHER1"), assistant("OWN1")],
    "system": [{"role": "system", "content": "OTHER1"}, user("OTHER2"), assistant("OWN1")],
    "turns": [
        *(user("OTHER2 \u00e9\n"), assistant(' OWN1 "\u00e9"\n'), user("OTHER3"), assistant("OWN2")),
        *(user("OTHER4"), assistant("OWN3\n\nOWN4")),
    ],
    "flags": [user("OTHER1"), assistant("OTHER2", loss=False), user("OTHER3"), assistant("OWN1")],
    "inline reasoning": [user("OTHER1"), assistant("<think>\nOWN1\n</think>\n\nOWN2")],
    "reasoning field": [user("OTHER1"), assistant("OWN2", reasoning_content="OWN1")],
    "earlier reasoning": [
        *(user("OTHER1"), assistant("<think>\nOWN1\n</think>\n\nOWN2")),
        *(user("OTHER2"), assistant("OWN4", thinking="OWN3"), user("OTHER3"), assistant("OWN5")),
    ],
    "untrained reasoning": [
        *(user("OTHER1"), assistant("OTHER2", reasoning_content="SPARE1", weight=0)),
        *(user("OTHER3"), assistant("OWN1")),
    ],
    "call": [user("OTHER1"), assistant("", call(1, "OWN1")), result(1, "OTHER2"), assistant("OWN2")],
    "last call": [user("OTHER1"), assistant("", call(1, "OWN1"))],
    "text beside a call": [user("OTHER1"), assistant("OWN1", call(1, "OWN2")), result(1, "OTHER2"), assistant("OWN3")],
    "reasoning before a call": [
        *(user("OTHER1"), assistant("", call(1, "OWN2"), reasoning_content="OWN1")),
        *(result(1, "OTHER2"), assistant("OWN4", reasoning_content="OWN3")),
    ],
    "parallel results": [
        *(user("OTHER1"), assistant("", call(1, "OWN1"), call(2, "OWN2"))),
        *(result(1, "OTHER2"), result(2, '{"OTHER3": "\u00e9"}\n'), assistant("OWN3")),
    ],
    "rounds of calls": [
        *(user("OTHER1"), assistant("OWN1"), user("OTHER2"), assistant("", call(1, "OWN2")), result(1, "OTHER3")),
        *(assistant("", call(2, "OWN3")), result(2, "OTHER4"), assistant("OWN4"), user("OTHER5"), assistant("OWN5")),
    ],
    "empty result": [user("OTHER1"), assistant("", call(1, "OWN1")), result(1, ""), assistant("OWN2")],
    "empty turns": [user("OTHER1"), assistant(""), user("OTHER2"), assistant("OWN1"), user(""), assistant("OWN2")],
    "prefill": [user("OTHER1"), assistant("OTHER2: OWN1", _prefill=len("OTHER2:"))],
    "prefill in reasoning": [user("OTHER1"), assistant("<think>\nOTHER2 OWN1\n</think>\n\nOWN2", _prefill=14)],
}
