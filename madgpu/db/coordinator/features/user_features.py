"""A new model's features as the user describes them: which columns, and each one's encoder."""

from __future__ import annotations

import json
from collections.abc import Sequence

from madgpu.common import errors
from madgpu.common.columns import INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import ALL_NAMED, quote, some_of
from madgpu.db.coordinator.features import json_keys, profiles, recognition, vocabulary
from madgpu.db.coordinator.features.json_keys import Key
from madgpu.db.coordinator.features.row_sql import RowSql
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.assembly import inheritance
from madgpu.model.autofit import column_choice
from madgpu.model.description import Json, Model
from madgpu.model.encoders import choosing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoders.frequent import frequent_among
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.encoders.reading import is_textual, json_text
from madgpu.model.encoders.registry import CHOICES_FOR_KEYS
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.encoders.times import times_among
from madgpu.model.exchange.imported_sequences import open_inputs

_NAMED_IN_A_NOTICE = 12
# An error about unsupported columns also names those with missing values. It looks at only this
# many rows, so that the error comes at once.
_ROWS_BEFORE_A_REFUSAL = 100_000


class Features:
    """fit's features: every column that is not a key or excluded, encoded according to its type."""

    def __init__(
        self, source: Source, listed: str | None, labels: list[Column], options: Json, style: Style
    ) -> None:
        self._source, self._style = source, style
        self._is_listed = listed is not None
        self._refuses_nulls = options.get("nulls", "error") == "error" and not style.imputes
        self._inherited: dict[str, list[Encoder]] = {}
        # For each column that is left out, the reason why.
        self._left_out: dict[str, str] = {}
        self._keys_left_out: list[Key] = []
        # What the options say of JSON keys, by names such as "payload.cart.total".
        encode, exclude = options.get("encode", {}), options.get("exclude", [])
        self._key_kinds = {n: kind for n, kind in encode.items() if names_a_key(source, n)}
        self._excluded_keys = [name for name in exclude if names_a_key(source, name)]
        self._kinds = {
            source.named(n).name: kind for n, kind in encode.items() if n not in self._key_kinds
        }
        excluded = [source.named(name) for name in exclude if name not in self._excluded_keys]
        weight = [source.named(options["weight"])] if "weight" in options else []
        if listed is None:
            self._left_out.update({each.name: 'named in "exclude"' for each in excluded})
            self._left_out.update({each.name: "the rows' weights" for each in weight})
            self.columns = [
                c for c in source.columns.values() if c not in (*labels, *excluded, *weight)
            ]
            self._leave_out_key()
        else:
            self.columns = source.listed(listed, "features")
            for others, role in (
                (labels, "the label"),
                (excluded, "excluded"),
                (weight, "the weight"),
            ):
                for column in set(self.columns) & set(others):
                    if others is labels and self._encodes_itself(column, labels):
                        continue
                    raise MadgpuError(f"{quote(column.name)} is {role}; leave it out of features")
        if not self.columns:
            raise MadgpuError(f"{source.table.sql} has only the label and a key; name the features")
        for name, kind in self._kinds.items():
            if source.columns[name] not in self.columns and (
                kind != "image" or source.columns[name] not in labels
            ):
                remedy = (
                    'a label\'s is chosen by "task"'
                    if source.columns[name] in labels
                    else "make it one"
                )
                raise MadgpuError(f'"encode" names {quote(name)}, which is no feature; {remedy}')
            choosing.require_suited(source.columns[name], kind)

    def _encodes_itself(self, label: Column, labels: list[Column]) -> bool:
        """Whether the label may also be a feature, as in an autoencoder.

        Any other label among the features is a mistake.
        """
        whole = label.type.element or label.type.is_vector or Pictures.reads(label)
        return bool(whole) or (len(labels) > 1 and set(labels) == set(self.columns))

    def inherit(self, source_model: Model, options: Json) -> set[str]:
        """Takes over encoders from `source_model`, and returns the names of their columns."""
        theirs = source_model.encoding.by_column()
        if {column.name for column in self.columns} == set(theirs):
            self.columns = [self._source.columns[name] for name in theirs]
        self._inherited = inheritance.features_from(
            source_model, self.columns, self._kinds, options
        )
        return set(self._inherited)

    def take_sequences_of(self, imported: Model) -> None:
        """Marks as sequences the columns that feed the imported model's padded inputs.

        It is called when the new model takes over the imported model's network.
        """
        only_one = len(self.columns) == len(imported.encoding.features) == 1
        for found in open_inputs(imported.encoding, imported.architecture).values():
            for column in self.columns:
                is_its = only_one or column.name == found.feature.column_name
                suits = found.is_asked_for or column.type.scalar_name in INTEGERS
                if is_its and suits and Sequences.reads(column):
                    self._kinds.setdefault(column.name, "sequence")

    async def _spot_pictures(self) -> None:
        for column in self.columns:
            if column.name not in self._kinds and await recognition.has_pictures(
                self._source, column
            ):
                self._kinds[column.name] = "image"

    def _leave_out(self, column: Column, reason: str) -> None:
        self.columns.remove(column)
        self._left_out[column.name] = reason

    def _leave_out_key(self) -> None:
        key = [c for c in self._source.key() if c in self.columns and c.name not in self._kinds]
        for column in key:
            self._leave_out(column, "part of the table's key")
        names = ", ".join(column.name for column in self.columns[:_NAMED_IN_A_NOTICE])
        if len(self.columns) > _NAMED_IN_A_NOTICE:
            names += f" and {len(self.columns) - _NAMED_IN_A_NOTICE} more"
        left_out = f" (not the key: {', '.join(column.name for column in key)})" if key else ""
        if self.columns:
            self._source.session.notice(f"features: {names}{left_out}")

    @property
    def left_out(self) -> list[Json]:
        columns = self._source.columns
        found = [(name, columns[name], reason) for name, reason in self._left_out.items()]
        found += ((key.name, key.column, key.fault) for key in self._keys_left_out)
        return [
            {"feature": name, "type": column.declared, "detail": reason}
            for name, column, reason in found
        ]

    async def encoders(self) -> list[Encoder]:
        await self._spot_pictures()
        fresh = [each for each in self.columns if each.name not in self._inherited]
        refused = [c for c in fresh if not (c.name in self._kinds or choosing.literal_kind(c))]
        if refused:
            raise await self._refusal(refused)
        encoders = await self._drafts(fresh)
        await self._settle_times(encoders)
        for least in (1, 2):
            own = [each for each in frequent_among(encoders) if each.least == least]
            found = await vocabulary.frequent_values(self._source, own, least)
            for each in own:
                await vocabulary.give_values(self._source, each, found[each.name])
        return encoders

    def with_inherited(self, made: list[Encoder]) -> list[Encoder]:
        place = {column.name: number for number, column in enumerate(self.columns)}
        inherited = (each for own in self._inherited.values() for each in own)
        return sorted([*made, *inherited], key=lambda each: place[each.column_name])

    async def _drafts(self, columns: Sequence[Column]) -> list[Encoder]:
        """Returns encoders that have their shapes, but have not yet learnt their values."""
        # A network that the user gave has inputs only for the top-level keys with scalar values.
        keys = await self._keys(
            [each for each in columns if self._kinds.get(each.name) == "keys"],
            only_plain=not self._style.own_network,
        )
        encoders: list[Encoder] = []
        for column in columns:
            if (kind := self._kinds.get(column.name)) != "keys":
                encoders.append(await self._draft(column, kind))
                continue
            own = [key for key in keys if key.column == column]
            if not own:
                self._without_keys(column)
            for key in own:
                usual = "number" if key.is_number else "category"
                encoders.append(self._key_draft(key, self._key_kinds.get(key.name, usual)))
        return self._named_apart(encoders)

    async def _draft(self, column: Column, kind: str | None) -> Encoder:
        encoder = self._style.encoder(column, kind)
        if encoder.takes_column_shape:
            encoder.shape = await shape_of(self._source, self._source.read_by(encoder))
        return encoder

    def _key_draft(self, key: Key, kind: str) -> Encoder:
        return self._style.encoder(key.column, kind, key.path, key.is_array)

    def _named_apart(self, encoders: list[Encoder]) -> list[Encoder]:
        taken = set(self._source.columns)
        for each in encoders:
            while each.path and each.name in taken:
                each.name += "_"
            taken.add(each.name)
        return encoders

    async def _keys(self, columns: Sequence[Column], only_plain: bool = False) -> list[Key]:
        """Returns the JSON keys that can be features, and records the others as left out."""
        keys = await json_keys.find(self._source, columns, only_plain)
        for name in self._excluded_keys:
            within = [key for key in keys if f"{key.name}.".startswith(f"{name}.")]
            if not within and any(name.startswith(f"{each.name}.") for each in columns):
                raise self._no_such_key("exclude", name, keys)
            for key in within:
                key.fault = 'named in "exclude"'
        usable = [key for key in keys if not key.fault]
        for name, kind in self._key_kinds.items():
            if kind not in CHOICES_FOR_KEYS:
                raise MadgpuError(
                    f'key {quote(name)} cannot be encoded as "{kind}"; use one of '
                    f"{', '.join(CHOICES_FOR_KEYS)}, or extract it in a view"
                )
            inherited = any(name.startswith(f"{each}.") for each in self._inherited)
            if not inherited and all(key.name != name for key in usable):
                raise self._no_such_key("encode", name, usable)
        self._keys_left_out += (key for key in keys if key.fault)
        return usable

    def _no_such_key(self, option: str, name: str, keys: Sequence[Key]) -> MadgpuError:
        remedy = errors.suggestion(name, [key.name for key in keys]) or "; take it out"
        return MadgpuError(
            f'"{option}" names {quote(name)}, which is not among the keys that the model can '
            f"use{remedy}",
            errors.UNDEFINED_COLUMN,
        )

    async def _settle_times(self, encoders: Sequence[Encoder]) -> None:
        """Finds the format of each text column or JSON key that the user has encoded as a time."""
        for each in times_among(encoders):
            column = self._source.columns[each.column_name]
            if each.path or is_textual(column):
                texts = json_text(column, each.path) if each.path else column
                profile = await profiles.of_column(self._source, texts)
                each.notation, profile = column_choice.in_plain_notation(profile)
                written_as = column_choice.time_type(profile)
                if not written_as:
                    raise MadgpuError(
                        f'{quote(each.name)} cannot be encoded as "time"; use "category", or '
                        'convert it in a view, since its values are not written like "2024-01-31", '
                        '"2024-01-31 14:30" or "14:30"'
                    )
                each.written_as = written_as

    def _without_keys(self, column: Column) -> None:
        raise MadgpuError(
            f"no two rows share a key with a scalar value in column {quote(column.name)}; extract "
            'its values in a view, or leave it out with "exclude"',
            errors.BAD_DATA,
        )

    async def _refusal(self, refused: Sequence[Column]) -> MadgpuError:
        kinds = {c.name: kind for c in refused if (kind := choosing.usual_kind(c))}
        remedies = [leaving_out(refused, self._is_listed), "convert it in a view"]
        if kinds:
            encode = json.dumps({"encode": kinds}, ensure_ascii=False)
            remedies[:0] = ["use autofit", f"give the option {encode}"]
        also = ""
        if self._refuses_nulls and (incomplete := await self._with_missing_values()):
            also = f". Also, column {some_of(incomplete, ALL_NAMED)} has missing values, for which "
            also += 'fit needs {"nulls": "impute"}'
        return MadgpuError(
            f"{typed(refused)}, but a feature must be a number, a boolean, text, "
            f"an enum, a picture or an array of numbers; {', or '.join(remedies)}{also}"
        )

    async def _with_missing_values(self) -> list[str]:
        known = [
            (c, kind)
            for c in self.columns
            if (kind := choosing.usual_kind(c)) not in (None, "keys")
        ]
        encoders = [self._style.encoder(column, kind) for column, kind in known]
        sample = self._source.sample(_ROWS_BEFORE_A_REFUSAL)
        return await RowSql(sample, encoders, {e.name: [] for e in encoders}).faulty_columns(())


def names_a_key(source: Source, name: str) -> bool:
    return name not in source.columns and any(
        name.startswith(f"{column.name}.") and choosing.usual_kind(column) == "keys"
        for column in source.columns.values()
    )


def typed(columns: Sequence[Column]) -> str:
    return ", ".join(f"column {quote(c.name)} is {c.declared}" for c in columns[:ALL_NAMED])


def leaving_out(columns: Sequence[Column], is_listed: bool) -> str:
    option = json.dumps({"exclude": [c.name for c in columns[:ALL_NAMED]]}, ensure_ascii=False)
    return "leave it out of features" if is_listed else f"leave it out with {option}"


async def shape_of(source: Source, column: Column) -> list[int]:
    shape = await source.shape_of(column)
    if shape is None:
        raise MadgpuError(
            f"column {quote(column.name)} of {source.table.sql} has only NULL or empty arrays",
            errors.BAD_DATA,
        )
    return shape
