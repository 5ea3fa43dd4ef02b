"""From arguments to a command, or to one line that says what is wrong with them."""

import contextlib
import dataclasses
import io
import itertools
import typing
from typing import Annotated, Any, Literal

import tyro

from .._hints import suggest


def parse(commands: dict[str, Any], arguments: list[str]) -> Any:
    name, *rest = arguments
    if name not in commands:
        raise ValueError(f"unknown command {name!r}: {suggest(name, commands)}")
    command = commands[name]
    if (parsed := _attempt(command, rest)) is not None:
        return parsed

    fields = dataclasses.fields(command)
    flags = {f"--{f.name.replace('_', '-')}": f.type for f in fields if typing.get_origin(f.type) is not Annotated}
    positional = [typing.get_args(f.type)[-1].metavar for f in fields if typing.get_origin(f.type) is Annotated]
    for i, argument in enumerate(rest):
        if not _is_flag(argument):
            continue
        flag, *values = argument.split("=", 1)
        flag = flag.replace("_", "-")
        if flag not in flags:
            raise ValueError(f"{name} has no option {flag}: {suggest(flag, flags)}")
        values += itertools.takewhile(lambda word: not _is_flag(word), rest[i + 1 :])
        values = values if typing.get_origin(flags[flag]) is tuple else values[:1]
        if flags[flag] is not bool and _attempt(command, [*positional, flag, *values]) is None:
            raise ValueError(f"{flag} takes {_describe(flags[flag])}" + f", not {' '.join(values)!r}" * bool(values))
    raise ValueError(f"too few or too many arguments: write {' '.join(['excite', name, *positional])} [options]")


def _attempt(command: Any, arguments: list[str]) -> Any:
    config = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # tyro complains in a box of many lines
            return tyro.cli(command, args=arguments, prog=f"excite {command.__name__.lower()}", config=config)
    except SystemExit as stop:
        if not stop.code:  # --help
            raise
    return None


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(typing.get_args(kind))
    if typing.get_args(kind):  # optional, or several
        return _describe(typing.get_args(kind)[0])
    return {int: "a whole number", float: "a number"}.get(kind, "a value")
