"""Reads Python's notation for calls and literals into plain data. Nothing is evaluated."""

from __future__ import annotations

import ast
import warnings
from dataclasses import dataclass
from typing import Any

from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError
from madgpu.model.allow_lists.signatures import is_number, shown

# Python's parser recurses in C, where a long enough expression would overflow the server's stack.
_LONGEST_TEXT = 8000
_DEEPEST = 12
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_EXAMPLE = "write, for example, optimizer=Adam(learning_rate=0.01), loss='mse', metrics=['mae']"


@dataclass(frozen=True)
class Call:
    name: str
    positional: list[Any]
    keywords: dict[str, Any]


def parse_keywords(text: str) -> dict[str, Any]:
    """Reads `a=1, b=[Name(c='d')]`. A bare name becomes its text, and a call becomes a Call."""
    tree = _parse(f"keywords({text}\n)", text)
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Name) or tree.args:
        raise MadgpuError(f"cannot read {shown(text)} as name=value pairs; {_EXAMPLE}")
    return _keywords(tree, 0)


def parse_value(text: str) -> Any:
    return _value(_parse(text.strip(), text), 0)


def _parse(source: str, original: str) -> ast.expr:
    if len(original) > _LONGEST_TEXT:
        raise MadgpuError(
            f"compile parameters of more than {_LONGEST_TEXT} characters must be written as JSON",
            LIMIT_EXCEEDED,
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = f" ({error.msg[:100]})" if isinstance(error, SyntaxError) else ""
        raise MadgpuError(f"cannot read {shown(original)}{cause}; {_EXAMPLE}") from None


def _keywords(call: ast.Call, depth: int) -> dict[str, Any]:
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg is None:
            raise MadgpuError(f"compile parameters cannot use **; {_EXAMPLE}")
        if keyword.arg in keywords:
            raise MadgpuError(f"{shown(keyword.arg)} is given twice; remove one")
        keywords[keyword.arg] = _value(keyword.value, depth + 1)
    return keywords


def _value(node: ast.expr | None, depth: int) -> Any:
    if depth > _DEEPEST:
        raise MadgpuError(f"compile parameters are nested too deeply; {_EXAMPLE}", LIMIT_EXCEEDED)
    if isinstance(node, ast.Constant) and isinstance(node.value, (str, int, float, type(None))):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
        number = _value(node.operand, depth + 1)
        if is_number(number):
            return -number if isinstance(node.op, ast.USub) else number
    elif isinstance(node, (ast.List, ast.Tuple)):
        return [_value(item, depth + 1) for item in node.elts]
    elif isinstance(node, ast.Dict):
        keys = [_value(key, depth + 1) for key in node.keys]
        if all(isinstance(key, str) for key in keys):
            return {key: _value(node.values[index], depth + 1) for index, key in enumerate(keys)}
    elif isinstance(node, ast.Call) and (name := _name(node.func)):
        return Call(name, [_value(item, depth + 1) for item in node.args], _keywords(node, depth))
    elif name := _name(node):
        return _WORDS.get(name.lower(), name)
    raise MadgpuError(f"compile parameters are never evaluated, so use plain values; {_EXAMPLE}")


def _name(node: ast.expr | None) -> str | None:
    """A name, or the end of a dotted one such as keras.optimizers.Adam."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return None
    if not isinstance(node, ast.Attribute):
        return root.id
    return node.attr if root.id in ("tf", "keras", "optimizers", "losses", "metrics") else None
