"""The kinds of value that settings take, with their bounds, and the means to define a setting."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


def setting(default: Any, meaning: str) -> Any:
    """Define a setting. The default is as config/config.yaml has it, so it may be an interpolation."""
    return Field(default, description=meaning)


def with_default(group: type[Group], name: str, default: Any) -> Any:
    """Give an inherited setting another default."""
    return Field(default, description=group.model_fields[name].description)


def as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _digits_as_text(value: Any) -> Any:
    """Turn a short commit hash that has only digits back into text, since YAML reads it as a number."""
    return str(value) if type(value) is int else value


# Numbers are strict, or `true` would pass for 1.
Count = Annotated[int, Field(strict=True, ge=1)]
Natural = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0)]
NonNegative = Annotated[float, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=10**6)]
Gibibytes = Annotated[float, Field(strict=True, gt=0, le=10**9)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
BelowOne = Annotated[float, Field(strict=True, ge=0, lt=1)]
Weight = Annotated[float, Field(strict=True)]
TopP = Annotated[float, Field(strict=True, gt=0, le=1)]
TopK = Annotated[int, Field(strict=True, ge=-1)]  # -1 is how vLLM and verl say "off"
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Revision = Annotated[Text, BeforeValidator(_digits_as_text)]
