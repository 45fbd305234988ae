"""The base classes of all options, and `flag`, with which a field is declared."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

MAX_INT = 2**31 - 1
MAX_FLOAT = 1e9
REQUIRED = ...  # the default of a flag that has none


@dataclass(frozen=True)
class Spelling:
    """How a field is written on the command line and in the environment."""

    # The flag's long name, where the field cannot have that name.
    name: str | None = None
    aliases: Sequence[str] = ()
    metavar: str | None = None
    positional: bool = False
    # The field has no flag: only `serve` sets it, for its children.
    internal: bool = False
    # A tuple is written as `--flag a b`, unless it is repeated: `--flag a --flag b`.
    repeated: bool = False
    # The variables that may hold the value, which make it a secret. The first that is set counts.
    secret_variables: Sequence[str] = ()

    @classmethod
    def of(cls, field: FieldInfo) -> Self:
        declared: Any = field.json_schema_extra
        return cls(**declared)


def flag(
    default: Any, help: str, *, ge: float | None = None, le: float | None = None, **spelling: Any
) -> Any:
    """Returns a field that is also a flag. `spelling` takes the fields of `Spelling`.

    The field's type decides the rest: a bool gets a --no- form, a tuple takes several values, and
    a Literal gives the choices. A number needs both bounds, which its error message names.
    """
    declared = Spelling(**spelling)
    return Field(
        default,
        description=help,
        ge=ge,
        le=le,
        repr=not declared.secret_variables,
        json_schema_extra=asdict(declared),
    )


def seconds_flag(default: float | None, help: str, *, ge: float = 0, le: float = MAX_FLOAT) -> Any:
    return flag(default, help, ge=ge, le=le, metavar="SECONDS")


def read_json(text: str, kind: type, example: str) -> Any:
    """Returns the value of a flag that takes JSON, which must be a `kind` such as dict."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"{text!r} is not JSON like '{example}'")
    return value


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object with these changes. Objects within it are merged too."""
    result = dict(base)
    for key, change in changes.items():
        both_are_objects = isinstance(change, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], change) if both_are_objects else change
    return result


AnyOptions = TypeVar("AnyOptions", bound="Options")


class Options(BaseModel):
    """A group of flags. The first line of a subclass's docstring is its heading in --help."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,  # The input may hold secrets.
        defer_build=True,  # A command builds the validators of only the models that it uses.
    )

    @classmethod
    def field_names(cls) -> set[str]:
        return set(cls.model_fields)

    @classmethod
    def flag_name(cls, field_name: str) -> str:
        spelling = Spelling.of(cls.model_fields[field_name])
        return spelling.name or "--" + field_name.replace("_", "-")

    def with_changes(self, **changes: object) -> Self:
        """Returns a copy. The new values are the program's own, so they are not validated."""
        if unknown := changes.keys() - self.field_names():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return self.model_copy(update=changes)

    def extract(self, kind: type[AnyOptions], **changes: object) -> AnyOptions:
        """Returns options of another `kind`, with the values of the fields that both kinds have."""
        shared = {name: getattr(self, name) for name in kind.field_names() & self.field_names()}
        return kind.model_validate(shared | changes)


class CommandConfig(Options):
    """Everything that one command is told. A subclass inherits the groups of flags that it takes.

    A config is resolved once, by the process that the user started. A child process gets it from
    `public_json` on its command line, and from `secret_environment`, which `ps` does not show.
    """

    command: ClassVar[str]

    @classmethod
    def secret_variables(cls) -> dict[str, Sequence[str]]:
        """Returns the environment variables of each secret field."""
        spellings = {name: Spelling.of(field) for name, field in cls.model_fields.items()}
        return {
            name: spelling.secret_variables
            for name, spelling in spellings.items()
            if spelling.secret_variables
        }

    @classmethod
    def resolve(cls, given: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        """Validates the given values. A secret that is not among them comes from `environment`."""
        secrets: dict[str, object] = {}
        for name, variables in cls.secret_variables().items():
            texts = [environment[variable] for variable in variables if variable in environment]
            if not texts:
                continue
            if isinstance(cls.model_fields[name].default, tuple):
                secrets[name] = texts[0].strip().splitlines()
            else:
                secrets[name] = texts[0]
        return cls.model_validate({**secrets, **given})

    def public_json(self) -> str:
        """Returns the values that differ from their defaults, but for the secrets."""
        values = self.model_dump(exclude_defaults=True)
        for name in self.secret_variables():
            if getattr(self, name):
                del values[name]
            else:
                # An unset secret is spelled out, or the child would take it from a variable that
                # it happens to inherit.
                values[name] = getattr(self, name)
        return json.dumps(values, separators=(",", ":"))

    def secret_environment(self) -> dict[str, str]:
        """Returns the variables that carry the secrets. Several values get a line each."""
        environment = {}
        for name, variables in self.secret_variables().items():
            if value := getattr(self, name):
                environment[variables[0]] = "\n".join(value) if isinstance(value, tuple) else value
        return environment
