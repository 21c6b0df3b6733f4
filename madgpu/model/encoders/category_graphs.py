"""Finds the codes of categories in an ONNX graph, as SQL and `Categories.code_of` do."""

from __future__ import annotations

import array
import math
from collections.abc import Mapping

from madgpu.common.columns import Type
from madgpu.model.encoders import parsing, text_graphs
from madgpu.model.encoders.file_inputs import looked_up
from madgpu.model.encoders.graph import Tensor
from madgpu.model.row_layout import UNSEEN_CODE

Codes = Mapping[str, int]

# In JSON, 3.0 equals 3.
WHOLE_WITH_A_POINT = r"(-?[0-9]+)[.]0+"
_BOOLEANS = {"false": 0.0, "true": 1.0}


def _or_else(codes: Tensor, others: Tensor) -> Tensor:
    return codes.where(codes > UNSEEN_CODE, others)


def of_texts(
    texts: Tensor, codes: Codes, kind: Type, in_key: bool, characters: int | None = None
) -> Tensor:
    """Only the first `characters` of a text are compared."""
    known = dict(codes)
    for text, code in codes.items():
        if kind.scalar_name == "inet" and text.endswith("/128" if ":" in text else "/32"):
            # The codes have an address's mask, which the server leaves out when it shows one host.
            known[text.partition("/")[0]] = code
        elif text in _BOOLEANS and (in_key or kind.scalar_name == "bool"):
            # This is how Python spells it.
            known.setdefault(text.title(), code)
    found = looked_up(texts, known, UNSEEN_CODE)
    if not (in_key or kind.is_text or kind.is_enum):
        return found
    other = text_graphs.without_trailing_spaces(texts)
    if in_key:
        is_whole = text_graphs.matches(texts, WHOLE_WITH_A_POINT)
        other = text_graphs.before(texts, ".").where(is_whole, other)
    found = _or_else(found, looked_up(other, codes, UNSEEN_CODE))
    for text in (each for each in codes if len(each) == characters):
        found = found.where(~text_graphs.starts_with(texts, text), codes[text])
    return found


def as_numbers(codes: Codes, kind: Type) -> dict[float, int] | None:
    """Returns the codes by number, or None if float64 cannot tell the categories apart."""
    numbers = [_BOOLEANS[text] if text in _BOOLEANS else float(text) for text in codes]
    if kind.name == "float4":
        numbers = array.array("f", numbers).tolist()
    is_exact = kind.name in ("float4", "float8") or all(abs(each) < 2**53 for each in numbers)
    by_number = dict(zip(numbers, codes.values()))
    return by_number if is_exact and len(by_number) == len(codes) else None


def of_times(texts: Tensor, codes: Codes, of_a_day: bool) -> tuple[Tensor, Tensor]:
    """Compares times however they are written. It also returns which texts are times."""
    read = parsing.time_of_day if of_a_day else parsing.instant
    by_seconds = {
        read(text)[0]: code for text, code in codes.items() if text not in parsing.ENDLESS
    }
    seconds = text_graphs.seconds_of(texts, of_a_day)
    is_time = (abs(seconds) < math.inf) | text_graphs.matches(texts, "|".join(parsing.ENDLESS))
    found = looked_up(texts, codes, UNSEEN_CODE)
    return _or_else(found, looked_up(seconds, by_seconds, UNSEEN_CODE)), is_time
