"""Casts between times with and without a time zone, by the server's own rules for that zone."""

from __future__ import annotations

import math

from madgpu.common.columns import Column, Type
from madgpu.db.expressions.memo import Memo
from madgpu.db.runtime.session import Session
from madgpu.model.encoders.parsing import DAY, NeedsZone
from madgpu.model.encoders.reading import OF_A_DAY, ZONED, as_seconds, present_offset

# These are roughly the times beyond which `as_seconds` does not cast, in seconds since 1970.
_EARLIEST, _LATEST = -2.104e11, 9.089e12
# The shifts that have been looked up. They stay valid for as long as the process lives.
_KNOWN = Memo()


async def cast(session: Session, memo: Memo, time: NeedsZone, zone: str) -> float:
    """Returns the time in seconds, after a cast to the type in `time.wanted`."""
    seconds, is_zoned = time.seconds, time.wanted in ZONED
    if zone == "UTC" or not _EARLIEST < seconds < _LATEST:
        return seconds
    if time.wanted in OF_A_DAY:
        offsets = memo.table("present offsets")
        if zone not in offsets:
            offsets[zone] = await session.value(
                f"SELECT date_part('epoch', {present_offset(zone)})"
            )
        return float(seconds + (-offsets[zone] if is_zoned else offsets[zone])) % DAY
    # Most days have one offset throughout, so all the rows of such a day share the same queries.
    midnight = int(seconds // DAY) * DAY
    shift = await _shift(session, midnight, is_zoned, zone)
    if shift != await _shift(session, midnight + DAY, is_zoned, zone):
        shift = await _shift(session, math.floor(seconds), is_zoned, zone)
    return seconds + shift


async def _shift(session: Session, seconds: int, to_zoned: bool, zone: str) -> int:
    """Returns the number of seconds that the cast adds to this time."""
    known: dict[tuple[int, bool, str], int] = _KNOWN.table("shifts")
    if (key := (seconds, to_zoned, zone)) not in known:
        given, wanted = ("timestamp", "timestamptz") if to_zoned else ("timestamptz", "timestamp")
        column = Column("time", Type(0, "pg_catalog", given), given, zone=zone)
        days, rest = divmod(seconds, DAY)
        value = "'epoch'::timestamp + $1::int4 * '1 day'::interval + $2::int4 * '1 s'::interval"
        if not to_zoned:
            value = f"timezone('0'::interval, {value})"
        after = await session.value(
            f"SELECT {as_seconds(column, wanted).sql}::int8 FROM (SELECT {value}) AS s(time)",
            str(days),
            str(rest),
        )
        known[key] = after - seconds
    return known[key]
