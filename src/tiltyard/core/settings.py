"""The base of every settings model. One model feeds the flags, YAML and the Python API."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import to_jsonable_python

from tiltyard.core.errors import TiltyardError, suggest
from tiltyard.core.keys import hashed, same_value
from tiltyard.core.migrations.hashes import without_added_settings

Part = TypeVar("Part", bound="Settings")
# Torch counts in 64 bits and computes in 32, where the product of two such numbers still fits.
LARGEST = 10**18
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            name, colon, _ = str(key).partition(":")
            if colon:  # YAML reads `name:value` as one key, and the value may be a secret.
                raise ValueError(f"unknown key that begins with '{name}:'. Put a space after the colon.")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _usable(cls, given: Any, validate: Any, info: ValidationInfo) -> Any:
        """What holds for every setting, whatever its own limits."""
        value = validate(given)
        if given is True and type(value) in (int, float):
            raise ValueError("give a number, not true or yes")
        most = 2**64 - 1 if info.field_name == "seed" else LARGEST
        if isinstance(value, int | float) and abs(value) > most:
            raise ValueError(f"give a number of at most {most:,}")
        if isinstance(value, str | Path) and _NOT_TEXT.search(str(value)):
            raise ValueError("this holds a null character, or bytes that are not UTF-8. Type it again")
        # No shell has seen a path from YAML or Python.
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111 (it never raises)

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str = "Settings") -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise TiltyardError(f"{where}: {explain(error)}") from error

    def given(self) -> dict[str, Any]:
        """The values that were set, leaving out defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def part(self, other: "type[Settings]") -> dict[str, Any]:
        """The values that `other` has fields for."""
        return {name: value for name, value in self if name in other.model_fields}

    def only(self, other: type[Part], **changes: Any) -> Part:
        """Those values as an `other`, for a function that should see no more."""
        return cast(Part, other.model_construct(**self.part(other) | changes))

    def changed(self, **changes: Any) -> Self:
        """Return a copy with these values, which are not validated. Settings themselves never change."""
        return self.model_copy(update=changes)

    def _fill_in(self, **values: Any) -> None:
        """Set values that follow from others. It is for validators, which run before anyone has seen the settings."""
        self.__dict__.update(values)
        self.__pydantic_fields_set__.update(values)

    def identity(self) -> dict[str, Any]:
        """Return the values that a stored hash is made of. Defaults are among them, so that a default may change."""
        return without_added_settings(self.part(type(self)))

    def __repr_args__(self) -> Any:
        return self.identity().items()  # `digest` hashes settings by their text.

    def record(self) -> dict[str, Any]:
        """Return the settings as they may be stored: as JSON values, with free-form ones as salted hashes."""
        values = self.model_dump(mode="json")
        for key, value in values.items():
            section = getattr(self, key)
            values[key] = section.record() if isinstance(section, Settings) else hashed(value)
        return values

    def declared_keys(self) -> set[str]:
        """Return the dotted key of each setting that a record holds."""
        keys = set()
        for key in self.model_dump(mode="json"):
            section = getattr(self, key)
            keys |= {f"{key}.{inner}" for inner in section.declared_keys()} if isinstance(section, Settings) else {key}
        return keys

    def completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return a stored record in the form that compares with `record()`.

        A setting that was added since gets its default. One that is unchanged gets this process's salt.
        """
        whole = dict(stored)
        current = self.model_dump(mode="json")
        for key, field in type(self).model_fields.items():
            if isinstance(section := getattr(self, key), Settings):
                whole[key] = section.completed(stored.get(key, {}))
            elif key in stored and key in current:
                whole[key] = hashed(current[key] if same_value(stored[key], current[key]) else stored[key])
            elif key not in stored and not field.is_required():
                whole[key] = hashed(to_jsonable_python(_default(field)))
        return whole


def _default(field: Any) -> Any:
    return field.get_default(call_default_factory=True)


def explain(error: ValidationError, as_flag: bool = False) -> str:
    """The first fault, with its key. Values are left out, since one may be a secret."""
    fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"])
    key = f"--{key.replace('_', '-')}" if key and as_flag else key
    reason = "this key is required" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" if key else reason
