"""Takes a Python function's body from its source, and checks that it can run in a worker."""

from __future__ import annotations

import ast
import builtins
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from madgpu.common.errors import MadgpuError

# A worker gives the body these globals.
_PROVIDED = {"task", "SD", "GD"}
_MAY_HOLD_A_LINE_BREAK = re.compile(r"'''|\"\"\"|\\\n")


def body_of(function: Callable[..., Any]) -> str:
    """The function's statements and comments, in a form that stays the same if it is indented."""
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise MadgpuError(f"create_function needs a function made with def, not {function!r}")
    source = _with_strings_on_one_line(_source(function))
    definition = _definition(source)
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        raise MadgpuError(
            f"{function.__name__} must be a plain def, without a decorator or async, because only "
            "its body is stored; use the decorator on a function inside the body"
        )
    first = definition.body[0]
    lines = source.split("\n")[: definition.end_lineno]
    start = min(each.lineno for each in (first, *getattr(first, "decorator_list", ()))) - 1
    before = lines[start].encode()[: first.col_offset].decode()
    while before.isspace() and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    body = "".join(f"{line.removeprefix(before)}\n" for line in lines[start:])
    _require_self_contained(function, body)
    return body


def _source(function: Callable[..., Any]) -> str:
    try:
        source = inspect.getsource(function)
    except OSError:
        raise MadgpuError(
            f"Python has not kept the source of {function.__name__}; define it in a file or in a "
            "notebook"
        ) from None
    # An indented definition can be parsed only inside a block.
    return f"if True:\n{source}" if source[0].isspace() else source


def _definition(source: str) -> ast.stmt:
    statement = ast.parse(source).body[0]
    return statement.body[0] if isinstance(statement, ast.If) else statement


def _strings(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Constant, ast.JoinedStr)):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def _with_strings_on_one_line(source: str) -> str:
    """Spells a string's line breaks as escapes, because indenting its lines would change it."""
    lines = source.encode().split(b"\n")
    literals = sorted(_strings(ast.parse(source)), key=lambda node: (node.lineno, node.col_offset))
    for node in reversed(literals):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        if first < last and _MAY_HOLD_A_LINE_BREAK.search(
            ast.get_source_segment(source, node) or ""
        ):
            before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = [before + ast.unparse(node).encode() + after]
    return b"\n".join(lines).decode()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _outside_names(function: Callable[..., Any], body: str) -> set[str]:
    """The names that the body reads, but that neither it nor Python itself defines."""
    if enclosed := set(function.__code__.co_freevars) - _PROVIDED:
        return enclosed
    parameters = ", ".join(inspect.signature(function).parameters)
    alone = f"def _({parameters}):\n\t" + body.replace("\n", "\n\t")
    instructions = list(_instructions(compile(alone, function.__name__, "exec", dont_inherit=True)))
    read, written = (
        {each.argval for each in instructions if each.opname in (f"{verb}_GLOBAL", f"{verb}_NAME")}
        for verb in ("LOAD", "STORE")
    )
    # The function's module may have given a built-in's name to something else.
    built_in = {
        name
        for name, value in vars(builtins).items()
        if function.__globals__.get(name, value) is value
    }
    return read - written - built_in - _PROVIDED - {"__name__", "__annotations__"}


def _require_self_contained(function: Callable[..., Any], body: str) -> None:
    if names := sorted(_outside_names(function, body)):
        raise MadgpuError(
            f"{function.__name__} uses {', '.join(names)} from outside its body, but a worker gets "
            "only the body; move imports and definitions into it, and pass values as parameters"
        )
