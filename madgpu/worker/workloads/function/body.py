"""Turns the body of a plpython3u function into a Python function, and explains its exceptions."""

from __future__ import annotations

import ast
import keyword
import linecache
import sys
import textwrap
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from madgpu.worker import failures

_FILE = "<function body>"
_MODULE = "madgpu_function"
_LONGEST_LINE = 160


class _NoDatabase:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a worker has no plpy.{name}, because it has no connection to the database; give it "
            "data as rows or arguments, and send messages with task.notice"
        )


def _statements(source: str) -> list[ast.stmt]:
    """Parses a body that may be indented as a whole, and keeps its strings and line numbers."""
    try:
        return ast.parse(source, _FILE).body
    except IndentationError:
        return ast.increment_lineno(ast.parse(f"if True:\n{source}", _FILE), -1).body


class Body:
    def __init__(self, name: str, source: str, parameters: Sequence[str]) -> None:
        self.name, self.parameters = name, parameters
        self._source, self._lines = source, source.split("\n")
        self._function: Any = None
        self._locals: list[str] = []
        # Libraries such as dataclasses look for the module that a class was defined in.
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        self._globals = vars(module)
        self._globals.update(SD={}, GD={}, plpy=_NoDatabase())

    def _compile(self) -> None:
        # TorchScript and others read the source of a function that the body defines.
        lines = [f"{line}\n" for line in self._lines]
        linecache.cache[_FILE] = len(self._source), None, lines, _FILE
        statements = _statements(self._source) or [ast.Pass()]
        # PL/Python's arguments are globals, so a body that assigns to one may declare it so.
        nodes = (node for statement in statements for node in ast.walk(statement))
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._locals = [
            name
            for name in self.parameters
            if name.isidentifier() and not keyword.iskeyword(name) and name not in declared
        ]
        module = ast.parse("def body(): pass")
        (definition,) = module.body
        assert isinstance(definition, ast.FunctionDef)
        definition.args.args, definition.body = list(map(ast.arg, self._locals)), statements
        defined: dict[str, Any] = {}
        code = compile(ast.fix_missing_locations(module), _FILE, "exec", dont_inherit=True)
        exec(code, self._globals, defined)
        self._function = defined["body"]

    def call(self, task: object, arguments: Mapping[str, Any]) -> Any:
        if self._function is None:
            self._compile()
        self._globals.update({"task": task, "args": list(arguments.values()), **arguments})
        return self._function(*(arguments[name] for name in self._locals))

    def explain(self, error: BaseException) -> str:
        """The exception and the body's innermost line, as the end of a sentence."""
        frames = traceback.walk_tb(error.__traceback__)
        numbers = [number for frame, number in frames if frame.f_code.co_filename == _FILE]
        text = f"{type(error).__name__}: {failures.summary(error)}".removesuffix(": ")
        if isinstance(error, ModuleNotFoundError):
            text += f"; install it on every host, in the environment of {sys.executable}"
        if not numbers:
            return text
        line = textwrap.shorten(self._lines[numbers[-1] - 1], _LONGEST_LINE, placeholder=" ...")
        return f"{text}\n  line {numbers[-1]}: {line}"
