"""A function's syntax tree, where its source still says what the function does, and a changed function from that."""

import __future__

import ast
import copy
import functools
import linecache
import operator
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

_FUTURES = functools.reduce(
    operator.or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names)
)


def changed(function: FunctionType, change: Callable[[ast.FunctionDef], None]) -> FunctionType | None:
    """The function after `change` has edited its tree, with its globals, closure, file and line numbers.

    None if it has no source, or its file has been edited since it was loaded.
    """
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        statements, whole = _parsed(text, code.co_filename, code.co_flags & _FUTURES)
    except (SyntaxError, ValueError):
        return None
    outer = next((each for each in statements if code.co_firstlineno <= (each.end_lineno or 0)), None)
    # An import compiles a whole file, and a notebook one statement at a time, which can give other instructions.
    if outer is None or (code not in whole and code != _code_in(outer, code)):
        return None
    outer = copy.deepcopy(outer)
    trees = [node for node in ast.walk(outer) if isinstance(node, ast.FunctionDef) and _defines(node, code)]
    if len(trees) != 1:
        return None
    change(trees[0])
    new = _code_in(ast.fix_missing_locations(outer), code)
    if new is None or new.co_freevars != code.co_freevars:
        return None
    result = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _defines(node: ast.FunctionDef, code: CodeType) -> bool:
    first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return (node.name, first_line) == (code.co_name, code.co_firstlineno)


@functools.lru_cache(maxsize=16)
def _parsed(text: str, file: str, flags: int) -> tuple[list[ast.stmt], set[CodeType]]:
    with warnings.catch_warnings(action="ignore"):  # the file's own, which its import has given
        statements = ast.parse(text, file).body
    return statements, set(_compiled(statements, file, flags))


def _compiled(statements: list[ast.stmt], file: str, flags: int) -> Iterator[CodeType]:
    return _nested(compile(ast.Module(statements, []), file, "exec", flags, dont_inherit=True))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_in(statement: ast.stmt, like: CodeType) -> CodeType | None:
    codes = _compiled([statement], like.co_filename, like.co_flags & _FUTURES)
    place = operator.attrgetter("co_qualname", "co_firstlineno")
    return next((code for code in codes if place(code) == place(like)), None)
