"""autofit's features: it looks at each column's values, and leaves out those that cannot help."""

from __future__ import annotations

from dataclasses import dataclass, fields

from madgpu import errors
from madgpu.db.coordinator import recognition, vocabulary
from madgpu.db.coordinator.features import Features, leaving_out, typed
from madgpu.db.coordinator.vocabulary import Frequent
from madgpu.errors import MadgpuError
from madgpu.model import regimen
from madgpu.model.columns import INTEGERS, Column
from madgpu.model.encoders import choosing
from madgpu.model.encoders.base import LARGEST, Encoder
from madgpu.model.encoders.frequent import EmbeddedCategories, FrequentCategories
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.tags import Tags
from madgpu.model.names import some_of

_MOST_ONE_HOT = 128
_ROWS_OF_A_CATEGORY = 3
# A column identifies its rows if fewer than this share of them have a value that another has.
_SHARED = 0.05
_ROWS_TO_COMPARE, _TELLING_REPEATS = 100_000, 10
_IDENTIFIER = "an identifier: nearly every row has a value of its own"


@dataclass
class _Profile:
    filled: int
    # For a single number.
    low: float | None
    high: float | None


class ChosenFeatures(Features):
    # The source's, once `encoders` has run.
    rows: int
    # By column: the kind that its values show, where its type suggests another.
    _recognized: dict[str, str]

    def _is_required(self, column: Column) -> bool:
        return self._is_listed or column.name in self._kinds

    def _leave_out_key(self) -> None:
        """A part of a key, such as the store or the day, may well be a feature."""
        key = self._source.key()
        for column in key:
            names_a_row = column.generated_key or (len(key) == 1 and column.primary)
            optional = column in self.columns and not self._is_required(column)
            if names_a_row and optional and choosing.usual_kind(column) != "time":
                self._leave_out(column, "an identifier: the table's key")

    def _without_keys(self, column: Column) -> None:
        if self._is_required(column):
            super()._without_keys(column)
        self._leave_out(column, "no two rows share a key with a scalar value")

    def _kind(self, column: Column) -> str | None:
        usual = "category" if choosing.is_named_as_a_code(column) else choosing.usual_kind(column)
        return self._kinds.get(column.name, self._recognized.get(column.name, usual))

    async def encoders(self) -> list[Encoder]:
        source, self._recognized = self._source, {}
        await self._spot_pictures()
        for column in (each for each in self.columns if each.name not in self._kinds):
            if await recognition.has_free_text(source, column):
                self._recognized[column.name] = "text"
            elif await recognition.has_sequences(source, column):
                self._recognized[column.name] = "sequence"
        if refused := [column for column in self.columns if not self._kind(column)]:
            raise MadgpuError(
                f"{typed(refused)}, which autofit has no encoding for; "
                f"{leaving_out(refused, self._is_listed)}, or convert it in a view"
            )
        for column in [c for c in self.columns if c.type.element or c.type.is_vector]:
            read = self._style.encoder(column, self._kind(column)).read(column)
            if not self._is_required(column) and await source.shape_of(read) is None:
                self._leave_out(column, "has only NULL or empty arrays")
        drafts = await self._drafts({column.name: self._kind(column) for column in self.columns})
        profiles = await self._profiles(drafts)
        categories = [each for each in drafts if isinstance(each, FrequentCategories)]
        frequent = await vocabulary.frequent_values(source, categories, least=2)
        faults = {
            e.name: await self._fault(e, profiles[e.name], frequent.get(e.name)) for e in drafts
        }
        kept = [
            e
            for e in drafts
            if not faults[e.name] or (e.key is None and self._is_required(source.columns[e.name]))
        ]
        # A number that counts the rows is all that some tables have.
        kept = kept or [e for e in drafts if faults[e.name] == _IDENTIFIER and e.choice == "number"]
        for each in drafts:
            column = source.columns[each.column_name]
            if column in self.columns and all(other.column_name != column.name for other in kept):
                self._leave_out(
                    column, "no key is of use" if each.key is not None else faults[each.name]
                )
        if not kept:
            raise MadgpuError(
                f"no column of {source.table.sql} can be learnt from: "
                f"{some_of(list(self._left_out))} is constant, empty, an identifier or excluded; "
                "add columns that describe the rows",
                errors.BAD_DATA,
            )
        bins = regimen.bins_for(sum(e.choice == "number" and not e.shape for e in kept))
        return [await self._completed(each, frequent.get(each.name), bins) for each in kept]

    async def _profiles(self, encoders: list[Encoder]) -> dict[str, _Profile]:
        filled, numbers = [], []
        for each in encoders:
            column = self._source.read_by(each)
            value, number = column.sql, "NULL::float8"
            if isinstance(each, Quantities) and not each.shape:
                number = f"{each.sql(column)}::float8"
                value = number = (
                    f"CASE WHEN pg_catalog.abs({number}) < {LARGEST}::float8 THEN {number} END"
                )
            filled.append(f"pg_catalog.count({value})")
            numbers.append(number)
        lows, highs = (
            ", ".join(f"pg_catalog.{end}({x})" for x in numbers) for end in ("min", "max")
        )
        (row,) = await self._source.session.scan(
            f"SELECT pg_catalog.count(*), ARRAY[{', '.join(filled)}]::int8[] AS filled,"
            f" ARRAY[{lows}]::float8[] AS low, ARRAY[{highs}]::float8[] AS high"
            f" FROM {self._source.sql}"
        )
        self.rows = row["count"]
        if self.rows < regimen.FEWEST_ROWS:
            raise MadgpuError(
                f"{self._source.table.sql} has {self.rows} rows, and autofit needs "
                f"{regimen.FEWEST_ROWS} to hold some out; add rows, or use fit",
                errors.BAD_DATA,
            )
        found = map(_Profile, row["filled"], row["low"], row["high"])
        return dict(zip((each.name for each in encoders), found))

    async def _fault(self, encoder: Encoder, profile: _Profile, frequent: Frequent | None) -> str:
        """Why the column is of no use; empty if it is."""
        complete = profile.filled == self.rows
        if not profile.filled:
            return "has only NULLs"
        if frequent and not isinstance(encoder, Tags):
            if complete and len(frequent.texts) == 1 and frequent.rows == self.rows:
                return "constant"
            return _IDENTIFIER * (frequent.rows < _SHARED * profile.filled)
        if not complete or profile.low is None or profile.high is None:
            return ""
        column = self._source.read_by(encoder)
        span = profile.high - profile.low + 1
        # A quantity would repeat by chance; a serial number does not, even in a sample of a table.
        repeats = min(self.rows, _ROWS_TO_COMPARE) ** 2 / (2 * span)
        telling = span == self.rows or (span > self.rows and repeats >= _TELLING_REPEATS)
        if column.type.builtin_name in INTEGERS and telling:
            (row,) = await self._source.session.scan(
                "SELECT pg_catalog.count(DISTINCT n) = pg_catalog.count(*) AS differ FROM"
                f" (SELECT {column.sql} FROM {self._source.sql} LIMIT {_ROWS_TO_COMPARE}) AS t(n)"
            )
            return _IDENTIFIER * bool(row["differ"])
        return "constant" * (profile.low == profile.high)

    async def _completed(self, encoder: Encoder, frequent: Frequent | None, bins: int) -> Encoder:
        if isinstance(encoder, Quantities):
            encoder.bins = encoder.bins or bins
        if frequent and isinstance(encoder, FrequentCategories):
            if type(encoder) is FrequentCategories and len(frequent.texts) > _MOST_ONE_HOT:
                encoder = EmbeddedCategories(
                    **{f.name: getattr(encoder, f.name) for f in fields(encoder)}
                )
            embedded = isinstance(encoder, EmbeddedCategories)
            encoder.least = 2 if embedded or self.rows < 200 else _ROWS_OF_A_CATEGORY
            await vocabulary.give_values(self._source, encoder, frequent)
        return encoder
