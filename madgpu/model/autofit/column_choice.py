"""How autofit chooses the kind of a column or a JSON key, from its name and its values."""

from __future__ import annotations

import math
import re
import statistics
import unicodedata
from dataclasses import dataclass, replace

from madgpu.common import limits
from madgpu.model.autofit import column_names
from madgpu.model.autofit.profile import Profile, is_blank, means_no_value
from madgpu.model.encoders import notations, reading

IDENTIFIER = "an identifier: nearly every row has a value of its own"

# A column is an identifier if less than this share of the rows have a value that repeats.
_SHARED = 0.05
# Numbers are taken for assigned ids if chance would give them at least this many equal pairs, but
# they have almost none.
_TELLING_REPEATS = 10
# With fewer rows than this, a few equal numbers are more likely ties in a ranking than repeated
# rows.
_ROWS_OF_A_RANKING = 200
# A column of texts holds numbers, or times, if at least this share of its texts are such. The other
# texts count as missing.
_MOSTLY = 0.9
# A column with up to this many values loses nothing by being encoded as categories.
_FEW_VALUES = 20
_MANY_VALUES = 128
_ROWS_OF_A_GROUP = 3
_WORDS_OF_A_TEXT, _WORDS_OF_A_SENTENCE = 3, 5
# Text in a script without spaces is recognized by its extra bytes in UTF-8, where each of its
# characters has two or more bytes after the first.
_EXTRA_BYTES_OF_A_TEXT = 16
_DIGITS_OF_A_CODE = 8
_FIRST_YEAR, _LAST_YEAR = 1600, 2050

_WRITTEN_AS_A_CODE = r"0[0-9]+|\+[0-9]{8,}|[0-9]{16,}"
_CODE_WITH_LETTER = r"[A-Z]+[0-9]+|[0-9]+[A-Z]"
_JSON = r'(?s)(\{|\[\s*\{)\s*".*[]}]'
# Patterns of values that mean something, but whose form depends on the country. Each key is the
# reason that is given for leaving such a column out.
_UNREAD = {
    "dates in an ambiguous or unknown form; convert them with to_date in a view": (
        r"[0-9]{1,2}[-/. ]([0-9]{1,2}|[A-Za-z]{3,9})[-/. ][0-9]{2,4}([ T][0-9:. APM]+)?"
    ),
    "numbers with a unit or a separator; convert them in a view": (
        r"[-+]?[$€£¥] ?-?[0-9][0-9,.]*|[-+]?[0-9][0-9,.]*( ?[%$€£]| [A-Za-z]{1,4})"
        r"|[-+]?[0-9.]+(,[0-9.]+)+|[-+]?[0-9]{1,3}([.][0-9]+)?"
    ),
}


@dataclass(frozen=True)
class Verdict:
    kind: str
    # Why the column is of no use, if so. `kind` then applies only if the user insists on the
    # column.
    fault: str = ""
    # For times in text: the type that they are written as.
    written_as: str | None = None
    notation: str | None = None


def may_name_things(name: str, profile: Profile) -> bool:
    """Whether a column of numbers must have its values counted before it is judged."""
    if not profile.whole or profile.low is None or profile.high is None:
        return False
    if column_names.is_code(name) or column_names.is_class(name):
        return True
    # Serial numbers span at least as many values as they have rows, but placeholders may fill nine
    # rows in ten.
    return not column_names.is_quantity(name) and profile.high - profile.low >= profile.filled / 10


def of_any(kind: str, profile: Profile) -> Verdict:
    """Applies the rules that hold for every kind, about columns that are empty or constant."""
    if not profile.filled:
        return Verdict(kind, "has only NULLs")
    if profile.distinct != 1 and (profile.low is None or profile.low != profile.high):
        return Verdict(kind)
    if profile.filled == profile.rows:
        return Verdict(kind, "constant")
    return Verdict("presence" if kind in ("number", "time") else kind)


def _is_unique(profile: Profile) -> bool:
    return profile.shared < _SHARED * profile.filled


def _identifier(kind: str, profile: Profile) -> Verdict:
    """Judges a column of identifiers. Its values tell nothing, but whether a row has one may."""
    if not all(map(is_blank, profile.placeholders)):
        # The placeholders become the categories, and all other values count as rare.
        return Verdict("category")
    present = profile.without(filter(is_blank, profile.sample)).filled
    if min(present, profile.rows - present) >= profile.notable_rows:
        return Verdict("presence")
    return Verdict(kind, IDENTIFIER)


def of_categories(profile: Profile) -> Verdict:
    if profile.distinct > 1 and _is_unique(profile.without(profile.placeholders)):
        return _identifier("category", profile)
    return of_any("category", profile)


def _are_serial(profile: Profile) -> bool:
    """Whether whole numbers repeat far less often than a quantity would by chance."""
    values = sorted(map(int, profile.numbers.values()))
    if len(set(values)) < profile.notable_rows or not _is_unique(profile):
        return False
    low, high, count = values[0], values[-1], profile.filled
    if profile.shared and count < _ROWS_OF_A_RANKING:
        return False
    if low < 0 < high or (low >= _FIRST_YEAR and high <= _LAST_YEAR):
        return False
    step = math.gcd(*(value - low for value in values))
    # A round step more likely comes from a grid, or from rounding.
    places = (high - low) // (step if step % 5 else 1) + 1
    if count >= 10 and places <= 1.25 * count:
        return True
    by_chance = count * -math.expm1(-count / places)
    return count**2 / (2 * places) >= _TELLING_REPEATS and profile.shared <= by_chance / 10


def of_numbers(name: str, profile: Profile) -> Verdict:
    plain, numbers = of_any("number", profile), profile.numbers.values()
    if plain != Verdict("number") or not numbers or not all(x.is_integer() for x in numbers):
        return plain
    if column_names.is_code(name):
        return of_categories(profile)
    if column_names.is_class(name) and 2 < profile.distinct <= profile.filled / _ROWS_OF_A_GROUP:
        return Verdict("category")
    if not column_names.is_quantity(name) and _are_serial(profile.without(profile.placeholders)):
        return _identifier("number", profile)
    return plain


def _are_mostly(profile: Profile, matching: list[str]) -> bool:
    """Whether most texts are among `matching`: the others must be placeholders, or be few."""
    known = set(matching)
    others = [text for text in profile.sample if text not in known and not means_no_value(text)]
    if not matching or not others:
        return bool(matching)
    values = profile.values_like(matching)
    return values > _FEW_VALUES and (
        values >= _MOSTLY * (values + profile.values_like(others))
        or profile.rows_like(matching) >= _MOSTLY * profile.rows_like([*matching, *others])
    )


def are_numbers(profile: Profile) -> bool:
    return _are_mostly(profile, list(profile.numbers))


def holds_numbers(name: str, profile: Profile) -> bool:
    """Whether a column of texts holds numbers, and not codes that merely look like numbers."""
    if column_names.is_code(name) or not are_numbers(profile):
        return False
    if column_names.is_quantity(name):
        return True
    if profile.matching(_CODE_WITH_LETTER) and all(map(str.isdigit, profile.numbers)):
        return False
    lengths = {len(text) if text.isdigit() else 0 for text in profile.numbers}
    if len(lengths) == 1 and min(lengths) >= _DIGITS_OF_A_CODE:
        return False
    return profile.rows_like(profile.matching(_WRITTEN_AS_A_CODE)) <= profile.filled / 100


def time_type(profile: Profile) -> str | None:
    """Returns the type that the texts are written as if they are times, and otherwise None."""
    for name, pattern in (("timestamp", reading.TIMESTAMP), ("time", reading.TIME_OF_DAY)):
        if _are_mostly(profile, times := profile.matching(pattern)):
            zoned = set(times) & set(profile.matching(reading.WITH_OFFSET))
            return f"{name}tz" if zoned else name
    return None


def _number_notation(profile: Profile) -> str | None:
    """Returns the local notation of the numbers in the texts, if they have one.

    If all values are ambiguous, as "1,200" is, the comma is taken to separate thousands.
    """
    plain = set(profile.numbers)
    fitting = {name: profile.matching(own.pattern) for name, own in notations.OF_NUMBERS.items()}
    name = max(fitting, key=lambda name: len(fitting[name]))
    local = [text for text in fitting[name] if text not in plain]
    signs = {sign for text in local for sign in re.findall(r"[^-+0-9.,\s]", text)}
    one_unit = len(signs) <= 1 and all(x == "%" or unicodedata.category(x) == "Sc" for x in signs)
    # A few values such as "1,2" are more likely lists.
    many = signs or name == "1,234.5" or profile.values_like(local) > _FEW_VALUES
    return name if local and one_unit and many and _are_mostly(profile, fitting[name]) else None


def _date_notation(profile: Profile) -> str | None:
    """Returns the local notation of the dates in the texts, or None if it cannot be told.

    Only a day after the 12th shows which number is the month.
    """
    dates = {
        name: len(profile.rewritten(own.plain).matching(reading.TIMESTAMP))
        for name, own in notations.OF_DATES.items()
    }
    return max(dates, key=dates.__getitem__) if len(set(dates.values())) > 1 else None


def in_plain_notation(profile: Profile) -> tuple[str | None, Profile]:
    """Returns the texts' local notation, if any, and their profile once that is rewritten."""
    notation = _number_notation(profile) or _date_notation(profile)
    return notation, profile.rewritten(notations.NOTATIONS[notation].plain) if notation else profile


def _is_free_text(profile: Profile) -> bool:
    """Judges by the distinct values, so that a frequent placeholder counts only once."""
    texts = [text for text in profile.sample if not is_blank(text)]
    if len(texts) < 2:
        return False
    if len({text[: limits.CATEGORY_CHARACTERS] for text in texts}) <= _MOSTLY * len(texts):
        # A category keeps only the start of a text, so these texts could not be told apart.
        return True
    rare = [text for text in texts if profile.sample[text] <= 2]
    values, rare_values = profile.values_like(texts), profile.values_like(rare)
    mostly_rare = 2 * values > profile.rows_like(texts) or (
        rare_values >= _FEW_VALUES and 2 * rare_values > values
    )
    if not mostly_rare and values <= _MANY_VALUES:
        return False
    own = (rare or texts) if mostly_rare else texts
    words = statistics.fmean(len(text.split()) for text in own)
    extra = statistics.fmean(len(text.encode(errors="replace")) - len(text) for text in own)
    return (
        words >= (_WORDS_OF_A_TEXT if mostly_rare else _WORDS_OF_A_SENTENCE)
        or extra >= _EXTRA_BYTES_OF_A_TEXT * (1 if mostly_rare else 2)
        or all(re.fullmatch(_JSON, text.strip()) for text in own)
    )


def of_texts(name: str, profile: Profile, are_json_numbers: bool = False) -> Verdict:
    if profile.distinct < 2:
        return of_any("category", profile)
    notation, plain = (None, profile) if are_json_numbers else in_plain_notation(profile)
    if notation:
        verdict = _of_plain_texts(name, plain)
        if verdict.kind in ("number", "time"):
            return replace(verdict, notation=notation)
    return _of_plain_texts(name, profile, are_json_numbers)


def _of_plain_texts(name: str, profile: Profile, are_json_numbers: bool = False) -> Verdict:
    if are_json_numbers or holds_numbers(name, profile):
        others = [text for text in profile.sample if text not in profile.numbers]
        verdict = of_numbers(name, profile.without(others))
        # To `Presence`, a text such as "N/A" is a value.
        marked = verdict.kind == "presence" and not all(map(is_blank, others))
        return Verdict("category") if marked else verdict
    if written_as := time_type(profile):
        return Verdict("time", written_as=written_as)
    if _is_free_text(profile):
        return Verdict("text")
    verdict = of_categories(profile)
    if verdict.fault == IDENTIFIER and not are_numbers(profile):
        for fault, pattern in _UNREAD.items():
            if _are_mostly(profile, profile.matching(pattern)):
                return Verdict("category", fault)
    return verdict
