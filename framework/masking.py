"""Keeping the secrets in settings out of all that a run stores, sends and prints. docs/runs.md has the rules."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

MASK = "***masked***"

# The endings of the groups in which users choose the names. A reward's or a pool's own name says nothing of its values.
_USERS_GROUPS = ("kwargs", "vllm", "label_selector")
# Names are matched as lower-case words with underscores between them.
_SURELY_SECRET = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|authori[sz]ation"
    r"|(api|access|auth|private|license|subscription|refresh|session|hf|hub)_?(key|token)s?(?![a-z])"
    r"|(^|_)(auth|bearer|cookies?|creds|jwt|pwd|pass)$"
)
_KEY_OR_TOKEN = re.compile(r"(^|_)(keys?|token)(_|$)")
# In this field, most keys name a column, and most tokens belong to a tokenizer.
_ORDINARY = re.compile(
    r"(^|_)(answer|prompt|question|response|solution|label|target|truth|gold|text|content|messages?|score|metric|"
    r"column|field|input|output|source|sort|group|id|bos|eos|eot|pad|unk|sep|cls|mask|start|begin|end|stop|special|"
    r"think|thinking|image|video|audio|yes|no|max|min|per)_(keys?|token)(_|$)"
    r"|(^|_)(key|token)_(ids?|level|type|name|column|field|words?|phrases?|points?)$"
)
# Secrets that show by their form within any text. The first group stays, and the second is the secret.
_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
_IN_VALUE = (
    _IN_URL,
    re.compile(r"(://)([^\s/:@]{16,})(?=@)"),
    re.compile(r"(?i)([?&](?:[\w-]*[_-])?(?:key|apikey|token|secret|sig|signature|code)=)([^\s&#'\"]+)"),
    re.compile(r"(?i)((?:password|passwd|pwd|secret|api[_-]?key)=)([^\s&;,'\"]+)"),
    re.compile(r"(?i)((?:^bearer|authorization: *\w+|api[_-]key:) +)([^\s'\"]+)"),
    re.compile(r"((?<![\w/.-]))(sk-[\w-]{20,}|hf_[A-Za-z0-9]{30,})(?![\w/.-])"),
)
_SHORTEST_IN_TEXT = 6  # a shorter value, such as vLLM's key EMPTY, would be found in texts that have nothing of it

_known: set[str] = set()


def masked(tree: Any) -> Any:
    """Return a copy of a tree of settings with MASK in place of each secret."""
    return _masked(tree, [])


def remember_secrets(tree: Any) -> None:
    """From now on, `scrubbed` takes the secrets of these settings out of any text in this process."""
    found: list[str] = []
    _masked(tree, found)
    for secret in found:
        for part in (secret, secret.removeprefix("Bearer ")):
            if len(part) >= _SHORTEST_IN_TEXT and part != MASK:
                _known.update((part, repr(part)[1:-1], quote(part, safe="")))


def scrubbed(text: str) -> str:
    """Return a message without the remembered secrets, and without the password of any URL."""
    for secret in sorted(_known, key=len, reverse=True):
        text = MASK.join(piece.replace(secret, MASK) for piece in text.split(MASK))
    return _IN_URL.sub(rf"\1{MASK}", text)


def masked_keys(tree: Any, key: str = "") -> Iterator[str]:
    """Yield the dotted name of each value that has lost a secret to masking."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from masked_keys(value, f"{key}.{name}" if key else str(name))
    elif MASK in str(tree):
        yield key


def is_secret(name: str, value: Any) -> bool:
    """Return whether a value is a secret by the name that a user gave it."""
    if value is None or isinstance(value, bool | float) or value == "":
        return False
    words = _words(name)
    if _SURELY_SECRET.search(words):
        return True
    if isinstance(value, int) and not words.endswith(("key", "token")):  # such as token_budget
        return False
    return bool(_KEY_OR_TOKEN.search(words)) and not _ORDINARY.search(words)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z0-9])|[\W_]+", "_", name).lower()


def _masked(value: Any, found: list[str], names: tuple[str, ...] | None = None) -> Any:
    """`names` leads from a group of the user's to the value, and is None outside such groups."""
    if isinstance(value, dict):
        return {name: _masked(item, found, _within(names, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, found, names) for item in value]
    if any(is_secret(name, value) for name in names or ()):
        # A plain word under a doubtful name, as in rubric_key=solution, is left alone where messages use it.
        is_word = re.fullmatch(r"[a-z_]{,15}", str(value))
        if not is_word or any(_SURELY_SECRET.search(_words(name)) for name in names or ()):
            found.append(str(value))
        return MASK
    for pattern in _IN_VALUE if isinstance(value, str) else ():
        found += [match[2] for match in pattern.finditer(value)]
        value = pattern.sub(rf"\1{MASK}", value)
    return value


def _within(names: tuple[str, ...] | None, name: str) -> tuple[str, ...] | None:
    if names is None:
        return () if name.endswith(_USERS_GROUPS) else None
    return (*names, name)
