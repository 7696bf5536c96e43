"""The base of every settings class. One pydantic model defines a command's flags, YAML keys and Python keywords.

A field's docstring is its flag's help. Settings are validated once and then frozen.
"""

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

SettingsT = TypeVar("SettingsT", bound="Settings")
# Torch counts in 64 bits and computes in 32, where the product of two such numbers still fits.
_MAX_NUMBER = 10**18
_MAX_SEED = 2**64 - 1
# A null character, or a surrogate, which is how Python holds a byte that is not UTF-8.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Settings(BaseModel):
    """A frozen group of settings, which refuses unknown keys and never quotes a value in an error."""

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
    def _check_keys(cls, given: Any) -> Any:
        """Refuse a key that is no field, and suggest the nearest one."""
        if not isinstance(given, Mapping):
            return given
        for key in given:
            name, colon, _ = str(key).partition(":")
            if colon:  # YAML reads `name:value` as one key, and the value may be a secret.
                raise ValueError(f"unknown key that begins with '{name}:'. Put a space after the colon.")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _check_common_limits(cls, given: Any, validate: Any, info: ValidationInfo) -> Any:
        """Apply the limits that hold for every setting, on top of its own, and expand `~` in a path."""
        value = validate(given)
        if given is True and type(value) in (int, float):
            raise ValueError("give a number, not true or yes")
        limit = _MAX_SEED if info.field_name == "seed" else _MAX_NUMBER
        if isinstance(value, int | float) and abs(value) > limit:
            raise ValueError(f"give a number of at most {limit:,}")
        if isinstance(value, str | Path) and _NOT_TEXT.search(str(value)):
            raise ValueError("this holds a null character, or bytes that are not UTF-8. Type it again")
        if isinstance(value, Path):  # No shell has seen a path from YAML or Python.
            return Path(os.path.expanduser(value))  # noqa: PTH111 (it never raises)
        return value

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str = "Settings") -> Self:
        """Return validated settings, or raise a `TiltyardError` whose message begins with `where`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise TiltyardError(f"{where}: {explain(error)}") from error

    def given(self) -> dict[str, Any]:
        """Return the values that were set, leaving out defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def part(self, other: "type[Settings]") -> dict[str, Any]:
        """Return the values that the settings class `other` has fields for."""
        return {name: value for name, value in self if name in other.model_fields}

    def only(self, other: type[SettingsT], **changes: Any) -> SettingsT:
        """Return these settings narrowed to the class `other`, for a function that should see no more than that."""
        values = self.part(other) | changes
        return cast(SettingsT, other.model_construct(**values))

    def changed(self, **changes: Any) -> Self:
        """Return a copy with these values, which are not validated. Settings themselves never change."""
        return self.model_copy(update=changes)

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with these values wherever the user gave none. They still do not count as given."""
        copy = self.model_copy()
        copy.__dict__.update({name: value for name, value in defaults.items() if name not in self.model_fields_set})
        return copy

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
        keys: set[str] = set()
        for key in self.model_dump(mode="json"):
            section = getattr(self, key)
            if isinstance(section, Settings):
                keys.update(f"{key}.{inner_key}" for inner_key in section.declared_keys())
            else:
                keys.add(key)
        return keys

    def comparable_record(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return a stored record in a form that equals `record()` if no setting has changed.

        A setting that was added since gets its default. One that is unchanged gets this process's salt.
        """
        record = dict(stored)
        current = self.model_dump(mode="json")
        for key, field in type(self).model_fields.items():
            section = getattr(self, key)
            if isinstance(section, Settings):
                record[key] = section.comparable_record(stored.get(key, {}))
            elif key in stored and key in current:
                is_unchanged = same_value(stored[key], current[key])
                record[key] = hashed(current[key] if is_unchanged else stored[key])
            elif key not in stored and not field.is_required():
                record[key] = hashed(to_jsonable_python(_default_of(field)))
        return record


def _default_of(field: Any) -> Any:
    return field.get_default(call_default_factory=True)


def explain(error: ValidationError, as_flag: bool = False) -> str:
    """Return a validation's first error, with its key or its flag. Values are left out, since one may be a secret."""
    first = error.errors()[0]
    reason = "this key is required" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
    key = ".".join(str(part) for part in first["loc"])
    if not key:
        return reason
    if as_flag:
        key = f"--{key.replace('_', '-')}"
    return f"{key}: {reason}"
