"""Translating verl's overrides into ours, by the table in keys.yaml. Code past this point never sees verl's names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.errors import InputError, suggest
from framework.settings.hints import TRL_NAMES, unknown_key
from framework.settings.schema import LOSSES, is_setting
from trainer.overrides import key_of, written
from trainer.verl.agents import AGENT_RULES, ONLY_NAMED_ROWS
from trainer.verl.rules import ONLINE_RULES, SFT_RULES, Get, Ours, implied_by

_GROUPS = {name.upper(): f"actor_rollout_ref.{name}" for name in ("actor", "ref", "rollout", "model")}
STOCK_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer")
_ONLINE_ONLY = ("actor_rollout_ref.", "critic.", "algorithm.", "reward")
_AGENT_KEYS = ("agent.tools", "agent.environment", "agent.program")


@dataclass
class Translation:
    overrides: list[str]
    notes: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    only_validates: bool = False
    directory: str | None = None  # the directory that verl would resume from

    def require_no_run_of_verls(self) -> None:
        if self.directory and Path(self.directory, "latest_checkpointed_iteration.txt").expanduser().exists():
            raise InputError(
                f"{self.directory} holds a run of verl's, whose checkpoints Windlass cannot resume. Name another "
                "trainer.default_local_dir, and to go on from its weights, merge them and give them as the model."
            )


def _spelled(text: str) -> str:
    return re.sub(rf"\b({'|'.join(_GROUPS)})(?=[.,}}])", lambda match: _GROUPS[match[0]], text)


def _expanded(pattern: str) -> list[str]:
    if not (choice := re.search(r"\{(.*?)\}", pattern)):
        return [_spelled(pattern)]
    return [key for part in choice[1].split(",") for key in _expanded(pattern.replace(choice[0], part, 1))]


def _match(key: str, patterns: Iterable[str]) -> str | None:
    return next(
        (pattern for pattern in patterns if pattern == key or ("*" in pattern and fnmatchcase(key, pattern))), None
    )


class _Table:
    def __init__(self, trainer: str) -> None:
        raw = yaml.safe_load(Path(__file__).with_name("keys.yaml").read_bytes())

        def section(name: str) -> dict[str, Any]:
            entries = {**raw[name], **raw.get(f"{trainer}_{name}", {})}
            return {key: value for pattern, value in entries.items() for key in _expanded(pattern)}

        self._older, self.renamed, self.combined = section("older"), section("renamed"), section("combined")
        self.refused = {
            key: (lacking, values)
            for lacking, entries in raw["refused"].items()
            for pattern, values in entries.items()
            for key in _expanded(pattern)
        }
        self.without_effect = [key for pattern in raw["without_effect"] for key in _expanded(pattern)]
        self.former_keys = [key for pattern in raw["former_sft"]["keys"] for key in _expanded(pattern)]
        self.former_defaults = raw["former_sft"]["defaults"] if trainer == "sft" else {}
        self.keys = [*self.renamed, *self.combined, *self.refused, *self.without_effect]

    def current(self, key: str) -> str:
        for older, current in self._older.items():
            if older.endswith(".") and key.startswith(older):
                return _spelled(current) + key.removeprefix(older)
            if _match(key, [older]):
                return _spelled(current)
        return key

    def fate(self, key: str, value: Any) -> str:
        """Return whether a key is combined, renamed or without effect, or raise an error if its value is refused.

        An exact name wins over a pattern, and among patterns a refusal wins.
        """
        fates = {
            "combined": self.combined,
            "refused": self.refused,
            "renamed": self.renamed,
            "none": self.without_effect,
        }
        found = [(pattern, fate) for fate, keys in fates.items() if (pattern := _match(key, keys))]
        pattern, fate = min(found, key=lambda pair: pair[0] != key)
        if fate == "refused" and value not in self.refused[pattern][1]:
            raise InputError(
                f"{key}={value} would change what is learned, and Windlass lacks {self.refused[pattern][0]}."
            )
        if isinstance(self.combined.get(key), bool) and not isinstance(value, bool):
            raise InputError(f"{key}={value}: it takes True or False.")
        return "none" if fate == "refused" else fate


@cache
def _table(trainer: str) -> _Table:
    return _Table(trainer)


def _leaves(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {key: value}
    return {leaf: item for name, inner in value.items() for leaf, item in _leaves(f"{key}.{name}", inner).items()}


def _values(texts: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in texts:
        try:
            override = OverridesParser.create().parse_override(text)
        except HydraException:
            raise InputError(f"Hydra cannot parse {text!r}.") from None
        if override.is_sweep_override() or override.is_delete():
            raise InputError(
                f"{text}: verl's keys take one value. To sweep, use our name for it; --cfg job shows that."
            )
        values |= _leaves(override.key_or_group, override.value())
    return values


def _resolved(values: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Resolve the interpolations that refer to verl's own keys."""
    if "${" not in repr(values):
        return values
    tree = OmegaConf.create()
    try:
        for key, value in (others | values).items():
            OmegaConf.update(tree, key, value)
        return {key: OmegaConf.select(tree, key) if isinstance(value, str) else value for key, value in values.items()}
    except OmegaConfBaseException as error:
        raise InputError(str(error).partition("\n")[0]) from None


def translate(overrides: Sequence[str]) -> Translation:
    """Replace verl's keys with ours. A command that has none of them comes back as it is."""
    recipe = next((text.partition("=")[2] for text in reversed(overrides) if key_of(text) == "recipe"), None)
    is_offline = recipe in LOSSES
    foreign = [text for text in overrides if "=" in text and not is_setting(key_of(text))]
    if not foreign:
        return Translation(list(overrides))
    table, other = _table("sft" if is_offline else "online"), _table("online" if is_offline else "sft")
    theirs = []
    for text in foreign:
        key, current = key_of(text), table.current(key_of(text))
        is_known = _match(current, table.keys) or any(
            known.startswith(table.current(f"{key}.")) for known in table.keys
        )
        if key.startswith("model.lora.") and key.removeprefix("model.lora.") in TRL_NAMES:
            raise InputError(unknown_key(key))  # verl's SFT trainer has this group too, and would ignore the key
        if is_known and not (is_offline and key.startswith(_ONLINE_ONLY)):
            theirs.append(text)
        elif _match(other.current(key), other.keys):
            which = "PPO trainer, not of SFT" if is_offline else "SFT trainer. Add recipe=sft"
            raise InputError(f"{key} is a key of verl's {which}.")
        elif hint := (theirs or key.startswith(("actor_rollout_ref", "trainer."))) and suggest(current, table.keys):
            raise InputError(f"{key} is not a setting, ours or verl's.{hint}")
    if not theirs:
        return Translation(list(overrides))
    ours = [text.lstrip("+") if is_setting(key_of(text)) else text for text in overrides if text not in theirs]
    try:
        return _translated(table, theirs, ours, recipe)
    except InputError as error:
        raise InputError(_spelled(str(error))) from None


def _translated(table: _Table, theirs: list[str], ours: list[str], recipe: str | None) -> Translation:
    own = {key_of(text): text.partition("=")[2] for text in ours}
    spellings, given, result = {}, {}, Translation([])
    for key, value in _resolved(_values(theirs), table.combined | own).items():
        if not _match(current := table.current(key), table.keys):
            raise InputError(f"{key} is not a setting, ours or verl's.{suggest(current, table.keys)}")
        spellings[current], given[current] = key, value

    settings, used = {}, {"trainer.val_only"}
    if with_defaults := recipe is None or recipe in LOSSES:
        settings = {entry[0]: entry[1] for entry in table.renamed.values() if len(entry) > 1}
        if table.former_defaults and (former := [key for key in given if _match(spellings[key], table.former_keys)]):
            settings |= table.former_defaults
            used.update(former)
        result.notes.append("This command has verl's keys, so what it leaves out has verl's defaults.")
    for key, value in given.items():
        fate, pattern = table.fate(key, value), _match(key, table.renamed)
        if pattern and (fate == "renamed" or pattern == key):
            used.add(key)
            settings |= (
                {} if value is None else {table.renamed[pattern][0].replace("*", key[len(pattern) - 1 :]): value}
            )

    defaults = table.combined | _seen_of(own) | ({} if with_defaults else implied_by(str(recipe)))
    for rule in SFT_RULES if recipe in LOSSES else (*ONLINE_RULES, *AGENT_RULES):
        found, read = _applied(rule, defaults, given)
        if (
            with_defaults
            or (read and read[0] in given)
            or (given.keys() & read and found != _applied(rule, defaults, {})[0])
        ):
            settings |= found
            used.update(read if found else ())

    if "critic.model.path" in settings and recipe is None and "algorithm.advantage" not in own:
        # verl accepts a critic's path even when there is no critic.
        ours = [text for text in ours if key_of(text) != "critic.model.path"]
    dropped = {"critic.model.path", *own}
    if "agent.default_loop" not in own and settings.get("agent.default_loop") == "single_turn_agent":
        result.notes.append(ONLY_NAMED_ROWS)
    if given.get("trainer.val_only"):
        result.only_validates, dropped = True, dropped | {"run.dir", "run.resume_from"}
        result.notes.append("trainer.val_only runs `eval`: it validates model.path, and looks for no checkpoint.")
    result.overrides = [f"{key}={written(value)}" for key, value in settings.items() if key not in dropped] + ours
    result.directory = None if "run.dir" in dropped else settings.get("run.dir")
    result.without_effect = [spellings[key] for key in given if key not in used]
    if result.without_effect:
        result.notes.append(f"These have no effect here: {', '.join(result.without_effect)}.")
    return result


def _seen_of(own: dict[str, str]) -> dict[str, Any]:
    """Return what the rules need to know about the settings that were given under Windlass's own names."""
    rank = own.get("model.lora.rank", "")
    return {
        "data.val_files": own.get("data.val_files", "null") != "null",
        "agent.is_on": any(own.get(key, "null") not in ("null", "[]") for key in _AGENT_KEYS),
        "agent.call_format": own.get("agent.call_format"),
        "rollout.backend": own.get("rollout.backend"),
        "rollout.max_staleness": own.get("rollout.max_staleness", "0") != "0",
        _spelled("MODEL.lora_rank"): int(rank) if rank.isdecimal() else 0,
    }


@dataclass
class _Reader:
    """The values that a rule can read, with a record of the keys that it has read."""

    defaults: dict[str, Any]
    given: dict[str, Any]
    read: list[str] = field(default_factory=list)

    def __call__(self, key: str) -> Any:
        self.read.append(key := _spelled(key))
        return self.given[key] if key in self.given else self.defaults[key]

    def is_given(self, key: str) -> bool:
        return _spelled(key) in self.given


def _applied(rule: Callable[[Get], Ours], defaults: dict[str, Any], given: dict[str, Any]) -> tuple[Ours, list[str]]:
    """Apply a rule, and return its settings with the keys that it read, in order."""
    get = _Reader(defaults, given)
    try:
        return rule(get), get.read
    except TypeError:
        raise InputError(f"A value has the wrong type in {', '.join(dict.fromkeys(get.read))}.") from None
