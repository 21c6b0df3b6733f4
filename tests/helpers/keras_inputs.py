"""Encodes rows for an exported Keras file from its madgpu.json, as the manual describes.

Release 0.2.0 printed such a program in its manual, so exported files must keep working with it.
"""

import datetime
import json
import math
import re
import zipfile

import numpy as np


def as_number(value):
    try:
        return np.nan_to_num(
            np.array(value, float).ravel(), nan=np.nan, posinf=np.nan, neginf=np.nan
        )
    except (TypeError, ValueError):
        return np.array([np.nan])


def plainly(text, notation):
    if "/" not in notation:
        return re.sub(f"[^-0-9{notation[-2]}]", "", text).replace(",", ".")
    if not (found := re.fullmatch(r"(\d+)[-/.](\d+)[-/.](\d{4})(.*)", text.strip())):
        return text
    month, day = found.group(1, 2) if notation == "12/31/2024" else found.group(2, 1)
    return f"{found[3]}-{month:0>2}-{day:0>2}{found[4]}"


def as_seconds(text, of_a_day):
    text = re.sub(r" ?UTC$", "Z", text.strip().replace("/", "-"))
    text = re.sub(r"(^|[T ])(\d:)", r"\g<1>0\2", text)
    text = f"1970-01-01 {text}" if of_a_day else f"{text}-01" if len(text) == 7 else text
    try:
        t = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    seconds = t.replace(tzinfo=t.tzinfo or datetime.UTC).timestamp()
    return seconds % 86400 if of_a_day else seconds


def quantity(f, x):
    median, spread = np.array(f["median"]), np.array(f["spread"])
    x = np.where(np.isnan(x), median, x)
    z = (x - median) / np.where(spread > 0, spread, np.inf)
    values = list(z / np.hypot(1, z / f["bound"]))
    if f["tail"]:
        values.append(np.clip(z[0], *f["tail"]) / 4)
    for low, high in zip(f["edges"], f["edges"][1:]):
        filled, usual = np.interp([x[0], median[0]], [low, high], [0, 1])
        values.append(
            (filled - usual) * 2 / math.sqrt(len(f["edges"]) - 1 - f.get("later_bins", 0))
        )
    return values


def calendar(seconds):
    t = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=seconds)
    values = [
        *np.eye(24)[t.hour],
        *np.eye(7)[t.weekday()],
        *np.eye(12)[t.month - 1],
        (t.day - 16) / 15,
    ]
    for days in (1, 365.2425):
        angle = 2 * math.pi * seconds / (days * 86400)
        values += [math.sin(angle), math.cos(angle)]
    return values


def encode(f, value):
    if f.get("key") is not None:
        for key in [*f.get("parents", []), f["key"]]:
            value = value.get(key) if isinstance(value, dict) else None
        if f["kind"] == "tags":
            is_list = isinstance(value, list)
            value = [x if isinstance(x, str) else json.dumps(x) for x in value] if is_list else None
        elif value is not None and not isinstance(value, str):
            value = json.dumps(value)
    if f.get("notation") and isinstance(value, str):
        value = plainly(value, f["notation"])
    kind, categories, missing = f.get("kind"), f["categories"], value is None
    if "written_as" in f and isinstance(value, str):
        value = as_seconds(value, f["written_as"] in ("time", "timetz"))
    if kind == "presence":
        blank = isinstance(value, str) and not value.strip()
        values = [not (missing or blank or (isinstance(value, float) and not math.isfinite(value)))]
    elif kind == "tags":
        values = [each in (value or []) for each in categories] + [math.log1p(len(value or []))]
    elif categories is not None:
        # As PostgreSQL writes it: true, 12, 10.0.0.1/32.
        text = None if missing else value[:200] if isinstance(value, str) else json.dumps(value)
        values = [each == text for each in categories]
        if kind == "embedded_categories":
            values = [values.index(True) + 1 if any(values) else 0]
    else:
        x = as_number(value)
        x = np.resize(x if len(x) else np.nan, math.prod(f["shape"]))
        missing = np.isnan(x).any()
        if kind in ("quantities", "times", "trending_times"):
            values = quantity(f, x)
            values += [0 if missing else calendar(x[0])[n] for n in f.get("calendar", [])]
            when = f["median"][0] if missing else x[0]
            values += [np.interp(when, *np.transpose(line)) for line in f.get("lines", [])]
        else:
            values = list(np.where(np.isnan(x), f.get("stand_in") or np.nan, x))
    return values + [missing] * f.get("flag", False)


def inputs(path, rows):
    """For keras.saving.load_model(path).predict."""
    features = json.loads(zipfile.ZipFile(path).read("madgpu.json"))["features"]
    encoded = [
        [x for f in features for x in encode(f, row[f.get("column", f["name"])])] for row in rows
    ]
    return np.array(encoded, "float32")
