"""How a command and its flags are declared."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# A flag is a function that adds itself to a parser or a group. Those two share no public type.
Flag = Callable[[Any], object]
# A command may return its exit status.
Run = Callable[[Namespace], int | None]


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    # What follows the command's name in the example of its help.
    example: str
    flags: Sequence[Flag]
    run: Run


def command(
    name: str, summary: str, *, example: str = "", flags: Sequence[Flag]
) -> Callable[[Run], Command]:
    return lambda run: Command(name, summary, example, flags, run)


def flag(*names: str, **settings: Any) -> Flag:
    """Takes the arguments of argparse's add_argument."""
    return lambda parser: parser.add_argument(*names, **settings)


def together(*flags: Flag) -> Flag:
    return lambda parser: [add(parser) for add in flags]


def section(title: str, *flags: Flag, description: str | None = None) -> Flag:
    """Flags that the help lists under a heading."""
    return lambda parser: together(*flags)(parser.add_argument_group(title, description))


def one_of(*flags: Flag) -> Flag:
    return lambda parser: together(*flags)(parser.add_mutually_exclusive_group())
