"""What the English name of a column or a JSON key says about its values."""

from __future__ import annotations

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_CODES = _set(
    "id uid uuid guid pk key code zip zipcode postcode postalcode postal fips phone telephone tel"
    " fax ssn sku isbn ean upc iban imei naics icd barcode rowname rownames"
)
# Words for things that are numbered. They make order_no and customerid codes, but not week_no or
# paid.
_THINGS = _set(
    "account acct agent area article batch booking branch campaign card case category city claim"
    " client company contract country county cust customer department dept device district doc"
    " document driver emp employee event family fax firm flight group hospital household invoice"
    " item license listing loan lot member merchant mobile model movie order part participant"
    " passenger patient person phone player policy post product permit record ref reference"
    " region respondent route row sample school seller serial session shop site state station"
    " store student subject supplier team telephone ticket tracking transaction user vendor zip"
    " class id iso provider pupil"
)
_ENDINGS = _set("id key code fips no nr nbr num number ref idx index")
_CLASSES = _set("category class cluster type kind species variety genre digit")
# As a whole name, these words identify a person or a place. After another word, they seldom do.
_GROUPS = _set(
    "account branch city client company country county customer department district firm group"
    " hospital household merchant participant patient person product region respondent seller shop"
    " site state station store subject supplier user vendor family batch"
)
_COUNTING = _set("n num nb number count cnt total sum avg mean")
_AMOUNTS = _set(
    "age amount amt balance budget cnt conc concentration cost count demand depth diameter"
    " dist distance dosage dose duration elevation altitude energy fee force freq frequency height"
    " humidity income length load mass population power pressure price profit qty quantity radius"
    " rate revenue salary sales speed spend temp temperature thickness total velocity voltage"
    " volume wage wavelength weight width angle pct percent celsius fahrenheit kelvin degrees"
    " mg ml kg km cm mm hz kwh mph rpm usd eur grams meters metres miles volts"
    " years months weeks days hours minutes seconds"
)
# A feature with such a name is a quantity, but a label with such a name may well have classes.
_AXES = _set(
    "year yr quarter month week day hour minute second ms time date timestamp ts epoch period"
    " elapsed cycle lag lat latitude lon lng longitude coord coordinate grid area size rank"
)
_NOT_PLURALS = _set(
    "species series diabetes news lens pos labels targets outputs outcomes results answers"
)
_BEINGS = _set(
    "customer patient user username client subject account person participant member student"
    " household session email"
)
# A date with such a name describes someone or something, and not when the row's event happened.
_NOT_EVENTS = _set(
    "birth birthday birthdate dateofbirth born dob built founded expires expiry expiration"
)


def _words(name: str) -> list[str]:
    """Splits a name into words. customerID and customer_id2 both give "customer" and "id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower()) or [""]


def _counts(words: list[str]) -> bool:
    """Whether the words name a count, as n_users and lines_of_code do."""
    return len(words) > 1 and (
        words[0] in _COUNTING
        or words[-2] == "per"
        or (words[1] == "of" and (words[0] == "no" or is_plural(words[0])))
    )


def is_code(name: str) -> bool:
    """Whether the name suggests numbers that only identify things."""
    words = _words(name)
    if _counts(words):
        return False
    if words[-1] in _CODES or words[0] == "id":
        return True
    return any(
        text.endswith(ending) and text[: -len(ending)] in _THINGS
        for text in (words[-1], "".join(words[-2:]))
        for ending in _ENDINGS
    )


def is_class(name: str) -> bool:
    """Whether the name suggests numbers that stand for groups, provided that they repeat."""
    words = _words(name)
    return (words[-1] in _CLASSES and not _counts(words)) or name.lower() in _GROUPS


def is_amount(name: str) -> bool:
    """Whether the name suggests numbers that measure or count something."""
    words = _words(name)
    if is_code(name) or is_class(name):
        return False
    return _counts(words) or words[-1] in _AMOUNTS


def is_plural(name: str) -> bool:
    """Whether the name is a plural, such as "claims", under which small integers are counts."""
    last = _words(name)[-1]
    return (
        bool(re.fullmatch(r".{2,}[^siua]s|children|people", last))
        and last not in _NOT_PLURALS
        and not {last[:-1], last[:-2], f"{last[:-3]}y"} & (_CLASSES | _CODES | {"group"})
    )


def is_quantity(name: str) -> bool:
    """Whether the name suggests numbers that have a meaning even if consecutive, as years do."""
    words = _words(name)
    if is_code(name) or "row" in words:
        return False
    # The name X is not an axis, because R gives it to a file's row numbers.
    is_axis = name != "X" and words[-1] in ("x", "y", "z", "t", "at") and not name[-1].isdigit()
    return is_axis or _counts(words) or any(each in _AMOUNTS or each in _AXES for each in words)


def is_entity(name: str) -> bool:
    """Whether the column identifies whom a row is about.

    That is true for customer_id and patient, but not for customer_age.
    """
    words = _words(name)
    if _counts(words):
        return False
    return words[-1] in ("id", "uuid", "key", *_BEINGS) or any(
        text.endswith(ending) and text[: -len(ending)] in _BEINGS
        for text in (words[-1], "".join(words[-2:]))
        for ending in (*_ENDINGS, "name")
    )


def may_date_events(name: str) -> bool:
    return not _NOT_EVENTS.intersection(_words(name))
