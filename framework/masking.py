"""Keeping the secrets in settings out of all that a run stores, sends and prints. docs/runs.md has the rules."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

MASK = "***masked***"

# Users choose the keys in groups whose names end like this. Only those keys can mark a secret, because the name of a
# reward or a pool says nothing about its values.
_USERS_GROUPS = ("kwargs", "vllm", "env_set")
# Names are matched as lower-case words with underscores between them.
_SURELY_SECRET = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|authori[sz]ation"
    r"|(api|access|auth|private|refresh|session|hf|hub)_?(key|token)s?(?![a-z])"
    r"|(^|_)(auth|bearer|cookies?|creds?|jwt|pass(code)?|pwd?)$"
)
_KEY_OR_TOKEN = re.compile(r"key(?!word)|token(?!i[sz])")
# In machine learning, most keys name a column, and most tokens belong to a tokenizer.
_ORDINARY = re.compile(
    r"(^|_)(answer|prompt|question|response|solution|label|truth|text|messages?|score|column|"
    r"bos|eos|eot|pad|unk|sep|mask|start|end|stop|special|think|thinking|image|max|min|per)_(key|token)s?(_|$)"
    r"|(^|_)(key|token)_(ids?|level|column|words?)$"
)
# ${oc.env:NAME} only says where a secret is, and a small number, as in {pass: 1, fail: 0}, is not a secret.
_NEVER_SECRET = re.compile(r"\$\{[\w.:]+\}|\d{,2}|true|false|null")
# These patterns recognise secrets within a text by their form. The first group is kept, and the second is masked.
_IN_URL = (
    re.compile(r"(://[^\s/:@\[]*:)(?!\d{1,5}/)(\S+)(?=@)"),  # a password, but not a port with a path after it
    re.compile(r"(https?://)([^\s/:@?]+(?=:?@)|[^\s/:@?]{20,}(?=:[^\s/]+@))"),  # a token in place of the user
)
_IN_USERS_VALUE = (
    *_IN_URL,
    re.compile(r"(?i)((?:[?&][\w-]*(?:key|token|sig|signature)|password|secret|api[_-]?key)=)([^\s&#;'\"]+)"),
    re.compile(r"(?i)(\bbearer +)([^\s'\"]{8,})"),
    re.compile(r"((?<![\w/.-]))(sk-[\w-]{20,}|(?:hf|gh[opsu]|github_pat)_\w{30,})(?![\w/.-])"),
)
_IN_PATH = re.compile(
    r"(?<![:/])(/)((?=[\w=-]*\d)[\w=-]{24,})(?![\w.=-])"
)  # some servers have the token in the URL's path
# A name and its value within a text, as in JSON, a header, a connection string or a command line.
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w/-])(?<!answer[ ])
    (?P<name>(?P<flag>--)?(?=[\w-]*(?:key|token|secret|pass|pw|cred|auth|cookie|jwt))[\w-]+)
    (?:\\?["']?[ ]*[:=][ ]*|(?(flag)[ ]+|(?!)))
    (?P<quote>\\?["'])?
    (?P<value>(?(quote)
        (?:\\.|[^\\])*?(?=(?P=quote)|$)
        |(?:\[[^]]*]|\{[^}]*}|(?:(?:basic|bearer|token|api-?key)[ ]+)?[^\s&;'"]*[^\s&;'",}])
    ))""",
    re.IGNORECASE | re.VERBOSE,
)
_SHORTEST_IN_TEXT = 6  # a shorter value, such as vLLM's key EMPTY, would match unrelated text

_known: set[str] = set()


def masked(tree: Any, key: str = "") -> Any:
    """Return a copy of a tree of settings with MASK in place of each secret. `key` is the dotted name of a subtree."""
    return _masked(tree, tuple(key.split(".")), [])


def remember_secrets(tree: Any, key: str = "") -> None:
    """Record the secrets in these settings, so that `scrubbed` removes them from any text in this process."""
    found: list[str] = []
    _masked(tree, tuple(key.split(".")), found)
    for secret in found:
        for part in (secret, secret.rpartition(" ")[2]):  # a header's value begins with its scheme
            if len(part) >= _SHORTEST_IN_TEXT and part not in MASK:
                _known.update((part, repr(part)[1:-1], quote(part, safe="", errors="replace")))


def scrubbed(text: str) -> str:
    """Return a message without the remembered secrets, and without the password or token of any URL."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _without(_IN_URL, text, [])


def masked_keys(tree: Any, key: str = "") -> Iterator[str]:
    """Yield the dotted name of each value in which a secret has been masked."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from masked_keys(value, f"{key}.{name}" if key else str(name))
    elif MASK in str(tree):
        yield key


def _masked(value: Any, path: tuple[str, ...], found: list[str]) -> Any:
    if isinstance(value, dict):
        names = {"value": value.get("name", value.get("key", "value"))}  # as in {name: Authorization, value: ...}
        return {name: _masked(item, (*path, str(names.get(name, name))), found) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, (*path, *_name_before(value, index)), found) for index, item in enumerate(value)]
    if _is_secret_by_name(value, path, found):
        return MASK
    if not isinstance(value, str):
        return value
    if value.startswith("mcp:"):  # a server's URL or command line is as free-form as a reward's arguments
        path, value = (*path, "kwargs", "mcp"), _without([_IN_PATH], value, found) if "://" in value else value
    if not _users_names(path):
        return _without(_IN_URL, value, found)

    def masked_pair(match: re.Match[str]) -> str:
        is_secret = _is_secret_by_name(match["value"], (*path, match["name"]), found)
        return match[0].removesuffix(match["value"]) + MASK if is_secret else match[0]

    return _NAMED_IN_TEXT.sub(masked_pair, _without(_IN_USERS_VALUE, value, found))


def _name_before(items: Sequence[Any], index: int) -> list[str]:
    """Return the item before this one if it names it, as in [Authorization, ...] or [--api-key, ...]."""
    name = str(items[index - 1]) if index else ""
    return [name] if re.fullmatch(r"[\w-]+" if len(items) == 2 else r"-[\w-]+", name) else []


def _without(patterns: Iterable[re.Pattern[str]], text: str, found: list[str]) -> str:
    for pattern in patterns:
        found += [match[2] for match in pattern.finditer(text)]
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _is_secret_by_name(value: Any, path: tuple[str, ...], found: list[str]) -> bool:
    """Return whether a value's name marks it as a secret. Add it to `found` if messages must hide it too."""
    if value is None or isinstance(value, bool | float) or _NEVER_SECRET.fullmatch(str(value)):
        return False
    names = _users_names(path)
    is_sure = any(map(_SURELY_SECRET.search, names))
    # A chat template's arguments go into the prompts and an export needs them, so only unambiguous names count there.
    is_secret = is_sure or ("chat_template_kwargs" not in path and any(_may_be_secret(name, value) for name in names))
    # A plain word under an ambiguous name, as in rubric_key=solution, is not removed from messages.
    if is_sure or (is_secret and not re.fullmatch(r"[a-z_]{,15}", str(value))):
        found.append(str(value))
    return is_secret


def _users_names(path: tuple[str, ...]) -> list[str]:
    """Return the keys of the path that the user chose, each in snake_case."""
    first = next((index + 1 for index, name in enumerate(path) if name.endswith(_USERS_GROUPS)), len(path))
    return [re.sub(r"(?<=[a-z])(?=[A-Z0-9])|[\W_]+", "_", name).lower() for name in path[first:]]


def _may_be_secret(name: str, value: Any) -> bool:
    is_number = isinstance(value, int) or re.fullmatch(r"\d{,6}", str(value))
    if is_number and not name.endswith(("key", "token")):  # such as token_budget
        return False
    return bool(_KEY_OR_TOKEN.search(name)) and not _ORDINARY.search(name)
