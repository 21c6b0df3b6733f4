"""Chooses autofit's features by each column's values, and leaves out columns that cannot help."""

from __future__ import annotations

from dataclasses import dataclass, replace

from madgpu.common import errors
from madgpu.common.columns import DOUBLE, FLOATS, INTEGERS, Column
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import some_of
from madgpu.db.coordinator.features import profiles, recognition, vocabulary
from madgpu.db.coordinator.features.json_keys import Key
from madgpu.db.coordinator.features.user_features import Features, leaving_out, typed
from madgpu.model.autofit import column_choice, column_names, training_plan
from madgpu.model.autofit.column_choice import IDENTIFIER, Verdict
from madgpu.model.autofit.profile import Profile
from madgpu.model.encoders import choosing
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.frequent import frequent_among
from madgpu.model.encoders.reading import json_at, json_text

_KEY = "an identifier: the table's key"


@dataclass
class _Candidate:
    """A column, or one of its JSON keys."""

    column: Column
    key: Key | None
    # The kind of encoding that the type suggests, or that the user asked for.
    kind: str
    is_asked_for: bool

    @property
    def name(self) -> str:
        """The name to judge the values by. A short JSON key, such as "id" or "no", takes its
        meaning from its parent key, so the name then includes the parent.
        """
        if self.key is None:
            return self.column.name
        own = self.key.path[-1]
        return own if len(self.key.path) == 1 or len(own) > 3 else ".".join(self.key.path[-2:])

    @property
    def values(self) -> Column:
        if self.key is None:
            return self.column
        return (json_at if self.key.is_array else json_text)(self.column, self.key.path)

    @property
    def is_single(self) -> bool:
        kind = self.column.type
        return not (self.key.is_array if self.key else kind.element or kind.is_vector)

    @property
    def is_plain_number(self) -> bool:
        return self.column.type.builtin_name in (*INTEGERS, *FLOATS)

    def needs_counting(self, profile: Profile) -> bool:
        if self.is_asked_for or not self.is_single:
            return False
        if self.is_plain_number:
            return column_choice.may_name_things(self.name, profile)
        return self.kind == "category"

    def judged(self, profile: Profile) -> Verdict:
        if self.is_asked_for:
            return Verdict(self.kind)
        if self.is_plain_number:
            return column_choice.of_numbers(self.name, profile)
        if not self.is_single or self.kind != "category":
            return column_choice.of_any(self.kind, profile)
        if self.key or self.column.type.is_text:
            return column_choice.of_texts(self.name, profile, bool(self.key and self.key.is_number))
        return column_choice.of_categories(profile)


class ChosenFeatures(Features):
    # The number of rows in the source. It is set once `encoders` has run.
    rows: int

    def _is_required(self, column: Column) -> bool:
        return self._is_listed or column.name in self._kinds

    def _names_a_row(self, column: Column) -> bool:
        """Whether the column is a key of the table that only identifies its rows.

        One part of a composite key, such as the store or the day, may well be a feature. So may a
        key that is a quantity, such as a year.
        """
        key = self._source.key()
        if column not in key or self._is_required(column):
            return False
        is_whole_key = len(key) == 1 and column.primary
        return column.generated_key or (is_whole_key and not column_names.is_quantity(column.name))

    def _leave_out_key(self) -> None:
        """Leaves out the table's key. A text key is judged later, since it may hold times."""
        for column in filter(self._names_a_row, list(self.columns)):
            if choosing.usual_kind(column) != "time" and not column.type.is_text:
                self._leave_out(column, _KEY)

    def _without_keys(self, column: Column) -> None:
        if self._is_required(column):
            super()._without_keys(column)
        self._leave_out(column, "no two rows share a key with a scalar value")

    async def _candidates(self) -> list[_Candidate]:
        source, kinds = self._source, {}
        await self._spot_pictures()
        for column in self.columns:
            kinds[column] = self._kinds.get(column.name, choosing.usual_kind(column) or "")
            if column.name not in self._kinds and await recognition.has_sequences(source, column):
                kinds[column] = "sequence"
        if refused := [column for column, kind in kinds.items() if not kind]:
            raise MadgpuError(
                f"{typed(refused)}, which autofit has no encoding for; "
                f"{leaving_out(refused, self._is_listed)}, or convert it in a view"
            )
        keys = await self._keys([column for column, kind in kinds.items() if kind == "keys"])
        candidates = []
        for column, kind in kinds.items():
            if kind == "keys":
                own = [key for key in keys if key.column == column]
                if not own:
                    self._without_keys(column)
                for key in own:
                    asked = self._key_kinds.get(key.name)
                    candidates.append(_Candidate(column, key, asked or "category", bool(asked)))
            elif await self._has_only_empty_arrays(column, kind):
                self._leave_out(column, "has only NULL or empty arrays")
            else:
                candidates.append(_Candidate(column, None, kind, column.name in self._kinds))
        return candidates

    async def _has_only_empty_arrays(self, column: Column, kind: str) -> bool:
        if self._is_required(column) or not (column.type.element or column.type.is_vector):
            return False
        return await self._source.shape_of(self._style.encoder(column, kind).read(column)) is None

    def _measurable(self, each: _Candidate) -> Column:
        """The values to profile. Scalar numbers and times are cast to `DOUBLE` to get a range."""
        if each.is_asked_for or not each.is_single or each.kind not in ("number", "time"):
            return each.values
        read = self._style.encoder(each.column, each.kind).read(each.column)
        through = "::int4" if read.type.builtin_name == "bool" else ""
        return read.derived(f"{read.sql}{through}::float8", DOUBLE)

    async def _verdicts(self, candidates: list[_Candidate]) -> list[Verdict]:
        source = self._source
        found = await profiles.measured(source, list(map(self._measurable, candidates)))
        self.rows = found[0].rows if found else training_plan.FEWEST_ROWS
        if self.rows < training_plan.FEWEST_ROWS:
            raise MadgpuError(
                f"{source.table.sql} has {self.rows} rows, and autofit needs "
                f"{training_plan.FEWEST_ROWS} to hold some out; add rows, or use fit",
                errors.BAD_DATA,
            )
        pairs = list(zip(candidates, found))
        await profiles.count_values(
            source, [(c.values, p) for c, p in pairs if c.needs_counting(p)]
        )
        verdicts = []
        for each, profile in pairs:
            verdict = each.judged(profile)
            if each.key is None and self._is_required(each.column):
                loses = each.is_plain_number and (verdict.fault or verdict.kind == "presence")
                kind = "number" if loses and not each.is_asked_for else verdict.kind
                verdict = replace(verdict, kind=kind, fault="")
            elif self._names_a_row(each.column) and verdict.kind not in ("time", "text"):
                verdict = Verdict(verdict.kind, _KEY)
            verdicts.append(verdict)
        return verdicts

    async def _encoder(self, each: _Candidate, verdict: Verdict) -> Encoder:
        if each.key:
            encoder = self._key_draft(each.key, verdict.kind)
        else:
            encoder = await self._draft(each.column, verdict.kind)
        encoder.notation = verdict.notation
        if each.is_asked_for:
            await self._settle_times([encoder])
        elif each.key or each.column.type.is_text:
            encoder.suit_text(verdict.written_as)
        return encoder

    async def encoders(self) -> list[Encoder]:
        candidates = await self._candidates()
        judged = list(zip(candidates, await self._verdicts(candidates)))
        # If no other column is usable, numbers that look like row numbers are kept, because some
        # tables have nothing else.
        kept = [(each, verdict) for each, verdict in judged if not verdict.fault] or [
            (each, verdict) for each, verdict in judged if verdict == Verdict("number", IDENTIFIER)
        ]
        used, used_columns = {id(each) for each, _ in kept}, {each.column for each, _ in kept}
        for each, verdict in judged:
            if each.key and id(each) not in used:
                each.key.fault = verdict.fault
                self._keys_left_out.append(each.key)
            if each.column not in used_columns and each.column in self.columns:
                self._leave_out(each.column, "no key is of use" if each.key else verdict.fault)
        if not kept:
            raise MadgpuError(
                f"no column of {self._source.table.sql} can be learnt from: "
                f"{some_of(list(self._left_out))} is constant, empty, an identifier or excluded; "
                "add columns that describe the rows",
                errors.BAD_DATA,
            )
        drafts = self._named_apart([await self._encoder(*pair) for pair in kept])
        bins = training_plan.bins_for(sum(e.choice == "number" and not e.shape for e in drafts))
        for draft in drafts:
            draft.use_bins(bins)
        return await self._with_values(drafts)

    async def _with_values(self, drafts: list[Encoder]) -> list[Encoder]:
        """Gives each categorical feature its values, whose number also decides its encoding."""
        categories, encoders = frequent_among(drafts), {each.name: each for each in drafts}
        frequent = await vocabulary.frequent_values(self._source, categories, least=2)
        for each in categories:
            encoders[each.name] = suited = each.suited_to(len(frequent[each.name]), self.rows)
            await vocabulary.give_values(self._source, suited, frequent[each.name])
        return list(encoders.values())
