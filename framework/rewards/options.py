"""The kwargs of the built-in rewards `code` and `judge`, and what the driver has to know of their calls."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from framework.errors import InputError, suggest


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def read(cls, key: str, kwargs: Mapping[str, Any]) -> Self:
        """Return the options, or refuse them. No message quotes a value, since it might be a secret."""
        known = list(cls.model_fields)
        if unknown := [name for name in kwargs if name not in known]:
            raise InputError(
                f"{key} has no option {unknown[0]}.{suggest(unknown[0], known)} It has {', '.join(known)}."
            )
        try:
            return cls(**kwargs).checked()
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
            raise InputError(f"{key} has unusable kwargs. {'. '.join(faults)}.") from None
        except ValueError as error:
            raise InputError(f"{key}: {error}") from None

    def checked(self) -> Self:
        """Return the options as the reward's processes get them, or raise a ValueError if they cannot work here."""
        raise NotImplementedError

    def most_calls(self, concurrency: int) -> int:
        return concurrency

    def own_time_s(self, answer: Any, columns: Mapping[str, Any]) -> float:
        """Return the seconds that the reward's own limits allow a call on this row, besides `reward.timeout_s`."""
        raise NotImplementedError
