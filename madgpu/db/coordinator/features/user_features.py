"""A new model's features as the user describes them: which columns, and each one's encoder."""

from __future__ import annotations

import json
from collections.abc import Sequence

from madgpu import errors
from madgpu.db.coordinator import recognition, vocabulary
from madgpu.db.coordinator.row_sql import RowSql
from madgpu.db.coordinator.source import Source
from madgpu.errors import MadgpuError
from madgpu.model import inheritance, limits
from madgpu.model.columns import INTEGERS, Column
from madgpu.model.description import Json, Model
from madgpu.model.encoders import choosing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.choosing import Style
from madgpu.model.encoders.frequent import FrequentCategories
from madgpu.model.encoders.numbers import Numeric
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.encoders.sequences import Sequences
from madgpu.model.imported_sequences import open_inputs
from madgpu.model.names import ALL_NAMED, quote, some_of

_NAMED_IN_A_NOTICE = 12
# A refusal looks no further for missing values, so that it comes at once.
_ROWS_BEFORE_A_REFUSAL = 100_000
# A key is a number if this share of its values are. The others count as missing.
_MOSTLY = 0.9


class Features:
    """Literal: a column is a feature unless it is a key or excluded, and its type decides."""

    def __init__(
        self, source: Source, listed: str | None, labels: list[Column], options: Json, style: Style
    ) -> None:
        self._source, self._style = source, style
        self._is_listed = listed is not None
        self._refuses_nulls = options.get("nulls", "error") == "error" and not style.imputes
        self._inherited: dict[str, list[Encoder]] = {}
        # The reason, by column.
        self._left_out: dict[str, str] = {}
        self._kinds = {source.named(n).name: kind for n, kind in options.get("encode", {}).items()}
        excluded = [source.named(name) for name in options.get("exclude", [])]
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
        """For an autoencoder. Any other label among the features is a mistake."""
        whole = label.type.element or label.type.is_vector or Pictures.reads(label)
        return bool(whole) or (len(labels) > 1 and set(labels) == set(self.columns))

    def inherit(self, donor: Model, options: Json) -> set[str]:
        """Returns the columns whose encoders it takes from that model."""
        if {column.name for column in self.columns} == set(theirs := donor.encoding.by_column()):
            self.columns = [self._source.columns[name] for name in theirs]
        self._inherited = inheritance.features_from(donor, self.columns, self._kinds, options)
        return set(self._inherited)

    def take_sequences_of(self, imported: Model) -> None:
        """For a model that takes over this one's network, and with it its padded inputs."""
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
        return [
            {"feature": name, "type": columns[name].declared, "detail": reason}
            for name, reason in self._left_out.items()
        ]

    async def encoders(self) -> list[Encoder]:
        await self._spot_pictures()
        fresh = [each for each in self.columns if each.name not in self._inherited]
        refused = [c for c in fresh if not (c.name in self._kinds or choosing.literal_kind(c))]
        if refused:
            raise await self._refusal(refused)
        encoders = await self._drafts({c.name: self._kinds.get(c.name) for c in fresh})
        for least in (1, 2):
            own = [e for e in encoders if isinstance(e, FrequentCategories) and e.least == least]
            found = await vocabulary.frequent_values(self._source, own, least)
            for each in own:
                await vocabulary.give_values(self._source, each, found[each.name])
        return encoders

    def with_inherited(self, made: list[Encoder]) -> list[Encoder]:
        place = {column.name: number for number, column in enumerate(self.columns)}
        inherited = (each for own in self._inherited.values() for each in own)
        return sorted([*made, *inherited], key=lambda each: place[each.column_name])

    async def _drafts(self, kinds: dict[str, str | None]) -> list[Encoder]:
        """With their shapes, but not yet their values."""
        encoders: list[Encoder] = []
        for name, kind in kinds.items():
            column = self._source.columns[name]
            if kind == "keys":
                encoders += await self._keys(column, {each.name for each in encoders})
                continue
            encoders.append(encoder := self._style.encoder(column, kind))
            if isinstance(encoder, Numeric):
                encoder.shape = await shape_of(self._source, self._source.read_by(encoder))
        return encoders

    async def _keys(self, column: Column, taken: set[str]) -> list[Encoder]:
        prefix, source = f"pg_catalog.{column.type.name}", self._source
        # Greenplum cannot always plan a function of the row in FROM.
        pairs = (
            f"SELECT {prefix}_each({column.sql}) AS pair FROM {source.sql}"
            f" WHERE {prefix}_typeof({column.sql}) = 'object' OFFSET 0"
        )
        found = await source.session.scan(
            "SELECT key, pg_catalog.avg((kind = 'number')::int4) AS numbers FROM"
            f" (SELECT (pair).key, {prefix}_typeof((pair).value) FROM ({pairs}) AS p) AS t(key,"
            " kind)"
            " WHERE kind IN ('number', 'string', 'boolean')"
            f" AND pg_catalog.length(key) <= {limits.CATEGORY_CHARACTERS} GROUP BY key"
            " HAVING pg_catalog.count(*) > 1"
            f' ORDER BY pg_catalog.count(*) DESC, key COLLATE "C" LIMIT {limits.JSON_KEYS}'
        )
        if not found:
            self._without_keys(column)
        encoders = []
        for row in sorted(found, key=lambda row: row["key"]):
            kind = "number" if row["numbers"] >= _MOSTLY else "category"
            encoders.append(encoder := self._style.encoder(column, kind, row["key"]))
            while encoder.name in taken or encoder.name in source.columns:
                encoder.name += "_"
            taken.add(encoder.name)
        return encoders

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
