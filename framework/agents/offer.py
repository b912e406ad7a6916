"""Which tools and which environment each row gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from framework.agents.interface import EnvironmentKind
from framework.data.messages import Message, is_missing, parsed
from framework.data.rows import Row
from framework.errors import InputError, suggest

_LOOPS = ("tool_agent", "single_turn_agent")


def tool_name(schema: Message) -> str:
    return schema["function"]["name"]


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What a run has for its rows. Its repr is part of the key of the tokenised prompts."""

    schemas: Sequence[Message]
    environments: Mapping[str, EnvironmentKind]
    has_program: bool
    default_loop: str

    def __post_init__(self) -> None:
        for own in [kind.schemas for kind in self.environments.values()] or [[]]:
            for name, count in Counter(map(tool_name, [*self.schemas, *own])).items():
                if count > 1:
                    raise InputError(f"agent.tools: {count} tools are called {name}. Each needs a name of its own.")

    @property
    def has_tools(self) -> bool:
        return bool(self.schemas) or any(kind.schemas for kind in self.environments.values())

    def is_single_turn(self, row: Row) -> bool:
        """Return whether verl's column `agent_name` keeps the row away from the tools."""
        if self.has_program or self.environments:
            return False
        loop = _column(row, "agent_name") or self.default_loop
        if loop not in _LOOPS:
            raise InputError(
                f"{row.place}: agent_name={str(loop)[:40]!r} is not one of verl's {' and '.join(_LOOPS)}. "
                "Write a loop of your own as agent.program or agent.environment."
            )
        return loop == "single_turn_agent"

    def environment_of(self, row: Row) -> str | None:
        """Return the key of the row's environment, or None if the run has none."""
        if self.environments.keys() <= {""}:
            return "" if self.environments else None
        if not isinstance(name := _column(row, "environment"), str) or name not in self.environments:
            raise InputError(
                f"{row.place}: the column environment has to name one of {list(self.environments)}, "
                f"and is {str(name)[:40]!r}.{suggest(str(name), self.environments)}"
            )
        return name

    def with_tools(self, row: Row) -> Row:
        """Return the row with the tools that the model sees. A row's own list of tools chooses among the run's."""
        if self.has_program or self.is_single_turn(row):
            return row
        if (environment := self.environment_of(row)) is None:
            schemas = list(self.schemas)
        else:
            schemas = [*self.schemas, *self.environments[environment].schemas]
            for name in (name for name in self.environments[environment].columns if name not in row.columns):
                raise InputError(
                    f"{row.place}: the environment's reset takes {name}, and the row's columns are "
                    f"{list(row.columns)[:30]}.{suggest(name, row.columns)}"
                )
        by_name = {tool_name(schema): schema for schema in schemas}
        if (chosen := _selection(row)) is None:
            return replace(row, tools=schemas or None)
        for name in (name for name in chosen if not isinstance(name, str) or name not in by_name):
            raise InputError(
                f"{row.place}: the row asks for the tool {str(name)[:40]!r}, and the run has {list(by_name)}."
                f"{suggest(str(name), by_name)} Add it to agent.tools."
            )
        return replace(row, tools=[by_name[name] for name in dict.fromkeys(chosen)] or None)


# This stands for an agent that has not been started. As with a program, its prompts cannot be tokenised yet.
UNKNOWN_OFFER = Offer(schemas=(), environments={}, has_program=True, default_loop=_LOOPS[0])


def tools_kwargs_of(row: Row) -> Mapping[str, Any]:
    """Return verl's arguments for each tool. Parquet gives a row the keys of all the others, as nulls."""
    given = _from_json(row, "tools_kwargs") or {}
    if not isinstance(given, dict):
        raise InputError(f"{row.place}: tools_kwargs must be an object, not {str(given)[:40]!r}.")
    return {name: own for name, own in given.items() if own is not None}


def _selection(row: Row) -> list[Any] | None:
    if not (chosen := _from_json(row, "tool_selection")):
        return row.tools and [schema["function"].get("name") for schema in row.tools]
    if not isinstance(chosen, list):
        raise InputError(f"{row.place}: tool_selection must be a list of names, not {str(chosen)[:40]!r}.")
    return chosen


def _from_json(row: Row, name: str) -> Any:
    value = _column(row, name)
    return parsed(value, name, row.place) if isinstance(value, str) else value


def _column(row: Row, name: str) -> Any:
    """Return a column or an entry of extra_info, or None if it is missing or empty. A header may be in words."""
    alike = (value for key, value in row.extra_info.items() if "_".join(str(key).lower().split()) == name)
    value = row.extra_info[name] if name in row.extra_info else next(alike, None)
    value = value.strip() if isinstance(value, str) else value
    return None if is_missing(value) or value == "" else value
