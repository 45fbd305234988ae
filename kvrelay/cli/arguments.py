"""Shows a model's fields to argparse, and words pydantic's errors in terms of flags.

argparse only collects the text that the user wrote. Defaults and validation are the model's.
"""

import argparse
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from kvrelay.config.options import AnyOptions, CommandConfig, Options, Spelling


def add_flags(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    """Adds a flag for each field, under the heading of the group that declares the field."""
    sections: dict[str, argparse._ArgumentGroup] = {}
    added: set[str] = set()
    for group in kind.__mro__:
        for name in inspect.get_annotations(group):
            if name not in kind.model_fields or name in added:
                continue
            added.add(name)
            if issubclass(group, CommandConfig):  # A command's own flags need no heading.
                _add_flag(parser, kind, name)
                continue
            heading = (group.__doc__ or "").splitlines()[0].rstrip(".")
            if heading not in sections:
                sections[heading] = parser.add_argument_group(heading)
            _add_flag(sections[heading], kind, name)


def given_values(args: argparse.Namespace, kind: type[Options]) -> dict[str, Any]:
    """Returns what the user wrote for the fields of `kind`. A flag that was not given is absent."""
    return {name: value for name, value in vars(args).items() if name in kind.model_fields}


def read_options(
    parser: argparse.ArgumentParser, args: argparse.Namespace, kind: type[AnyOptions]
) -> AnyOptions:
    """Returns the options that `add_flags` added to a script's own parser, or exits."""
    given = given_values(args, kind)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        parser.error(explain(error, kind, given, locations={}))


def explain(
    error: ValidationError,
    kind: type[Options],
    given: Mapping[str, object],
    locations: Mapping[str, str],
) -> str:
    """Returns a message for the first error. `locations` has the file and line of some fields."""
    first = error.errors()[0]
    is_our_message = first["type"] == "value_error"
    cause = str(first["ctx"]["error"]) if is_our_message else first["msg"]
    if not first["loc"]:  # The error is about several flags together.
        return cause
    name = str(first["loc"][0])
    if name not in kind.model_fields:
        return f"there is no option {name}"
    field = kind.model_fields[name]
    if _is_number(field) and not is_our_message:
        cause = f"{given[name]!r} is not {_describe_range(field)}"
    elif first["type"] == "literal_error":
        cause = f"invalid choice: {given[name]!r} (choose from {', '.join(_choices(field))})"
    flag_names = "/".join(_flag_names(kind, name))
    message = f"argument {flag_names}: {cause}"
    return f"{locations[name]}: {message}" if name in locations else message


def _add_flag(section: argparse._ActionsContainer, kind: type[Options], name: str) -> None:
    field = kind.model_fields[name]
    spelling = Spelling.of(field)
    if spelling.internal:
        return
    if spelling.positional:
        section.add_argument(name, metavar=spelling.metavar, help=_help(field))
        return
    section.add_argument(
        *_flag_names(kind, name),
        dest=name,
        default=argparse.SUPPRESS,
        help=_help(field),
        **_value_settings(field),
    )


def _flag_names(kind: type[Options], name: str) -> list[str]:
    return [kind.flag_name(name), *Spelling.of(kind.model_fields[name]).aliases]


def _value_settings(field: FieldInfo) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that say which values the flag takes."""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    spelling = Spelling.of(field)
    settings: dict[str, Any] = {"metavar": spelling.metavar or ("N" if _is_number(field) else None)}
    if choices := _choices(field):
        # argparse must not check them, since some of vLLM's other values are translated later.
        settings["metavar"] = "{" + ",".join(choices) + "}"
    if spelling.repeated:
        settings["action"] = "append"
    elif get_origin(field.annotation) is tuple:
        settings["nargs"] = "+"
    return settings


def _help(field: FieldInfo) -> str:
    text = field.description or ""
    if field.default and field.annotation is not bool and not field.is_required():
        text += f" (default {field.default})"
    if variables := Spelling.of(field).secret_variables:
        text += f" (or ${variables[0]})"
    return text


def _type_parts(annotation: Any) -> Iterator[Any]:
    """Yields a type and all that it is made of, such as the int in `int | None`."""
    yield annotation
    for argument in get_args(annotation):
        yield from _type_parts(argument)


def _choices(field: FieldInfo) -> list[str]:
    literals = [part for part in _type_parts(field.annotation) if get_origin(part) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _is_number(field: FieldInfo) -> bool:
    return any(part in (int, float) for part in _type_parts(field.annotation))


def _describe_range(field: FieldInfo) -> str:
    (least,) = (bound.ge for bound in field.metadata if hasattr(bound, "ge"))
    (most,) = (bound.le for bound in field.metadata if hasattr(bound, "le"))
    if int in _type_parts(field.annotation):
        return f"a whole number in {least}..{most}"
    if Spelling.of(field).metavar == "GIB":
        return f"a number of GiB from {least:g} to {most:,}"
    return f"a number from {least:g} to {most:g}"
