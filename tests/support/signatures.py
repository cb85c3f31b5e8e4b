"""Lists the public API as text: ``python -m tests.support.signatures > tests/signatures.txt``."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import re
import runpy
import textwrap
from unittest import mock

MODULES = (
    "numcol",
    "numcol.plot",
    "numcol.compat.ck",
    "numcol.compat.clblast",
    "numcol.compat.ndimage",
    "numcol.compat.torch",
)
COMMAND = "python -m numcol"


def _call(name, function, indent=""):
    """Annotations are left out, since they name private aliases."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = name + str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return textwrap.fill(
        re.sub(r"<function (\S+) at \w+>", r"\1", text),
        110,
        initial_indent=indent,
        subsequent_indent=indent + " " * 8,
    )


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("numcol")


def _class(name, kind):
    foreign = next(base for base in kind.__mro__ if not _is_ours(base))
    yield f"class {name}" + ("" if foreign is object else f"({foreign.__name__})")
    if issubclass(kind, enum.Enum):
        yield from (f"    {member.name} = {member.value!r}" for member in kind)
        return
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (f"    {field}" for field in fields if not field.startswith("_"))
    members = {
        key: value for base in kind.__mro__[::-1] if _is_ours(base) for key, value in vars(base).items()
    }
    for key, value in sorted(members.items()):
        if key not in fields and (not key.startswith("_") or key in ("__init__", "__call__")):
            yield (
                _call(key, getattr(kind, key), "    ")
                if inspect.isroutine(value) and callable(getattr(kind, key))
                else f"    {key}"
            )


def _module(name):
    module = importlib.import_module(name)
    for key in module.__all__:
        value = getattr(module, key)
        if inspect.isclass(value):
            yield from _class(key, value)
        else:
            yield _call(key, value) if callable(value) else f"{key} = {value!r}"


def _flags(parser, indent=""):
    for action in parser._actions:  # argparse has no public list of them
        if isinstance(action.choices, dict):
            for name, command in action.choices.items():
                yield indent + name
                yield from _flags(command, indent + "    ")
        elif action.dest != "help":
            facts = {
                "nargs": action.nargs,
                "default": action.default,
                "choices": action.choices and list(action.choices),
            }
            words = [f"{key}={value!r}" for key, value in facts.items() if value is not None]
            yield indent + " ".join([*(action.option_strings or [action.dest.upper()]), *words])


def _command_line():
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("numcol", run_name="__main__")
    return _flags(parse.call_args.args[0])


def section(name):
    """Of one of `MODULES`, or of `COMMAND`."""
    return "\n".join([f"[{name}]", *(_command_line() if name == COMMAND else _module(name))])


if __name__ == "__main__":
    print(*map(section, (*MODULES, COMMAND)), sep="\n\n")
