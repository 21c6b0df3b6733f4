"""Checks the text of a flag, and turns it into its value."""

from __future__ import annotations

import argparse
import csv
import json
import math
import os
from pathlib import Path
from typing import Any

from madgpu.client.loading.dataset import DATA_SUFFIXES


def as_path(text: str) -> Path:
    return Path(text).expanduser()


def as_table(text: str) -> str:
    if text.lower().endswith(DATA_SUFFIXES) and os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text} is a file; make it a table with madgpu load")
    return text


def as_names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def as_integers(text: str) -> list[int]:
    try:
        return [int(part) for part in as_names(text.strip("[]"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 64,32, not {text!r}") from None


def as_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def as_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds above 0 and up to a day, not {text!r}")
    return seconds


def as_key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as seed=1, not {text!r}")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value


def as_validation_by(text: str) -> str | dict[str, Any]:
    if text == "random":
        return text
    if text.lstrip().startswith("{"):
        return as_json_object(text)
    kind, _, column = text.partition(":")
    if kind not in ("time", "group") or not column:
        raise argparse.ArgumentTypeError(
            f"expected random, time:COLUMN or group:COLUMN, not {text!r}"
        )
    return {kind: column}


def _json_value(text: str) -> Any:
    """Parse JSON that is given in place, or else the file that the text names."""
    try:
        return json.loads(
            text if text.lstrip().startswith(("{", "[")) else as_path(text).read_bytes()
        )
    except OSError as error:
        raise argparse.ArgumentTypeError(f"expected JSON or a file of JSON: {error}") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None


def as_json_text(text: str) -> str:
    return json.dumps(_json_value(text))


def as_json_object(text: str) -> dict[str, Any]:
    value = _json_value(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('expected an object, such as {"batch_size": [16, 64]}')
    return value
