"""Runs a pretrained model over a source's rows."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common import errors, limits
from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError
from madgpu.common.options import Rule, bad_value, check_options, integer, short_text
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.inference.destination import Added, Computation, Destination
from madgpu.db.coordinator.jobs.cluster import Cluster, cluster_for
from madgpu.db.coordinator.jobs.row_feed import RowFeed
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup, running_job
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import StoredPretrained
from madgpu.db.runtime.session import Session
from madgpu.devices.placement import routing
from madgpu.devices.placement.options import Placement
from madgpu.model.description import Json
from madgpu.model.encoders.pictures import Pictures
from madgpu.model.pretrained import inputs, prompts
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.workloads.pretrained import PROGRAM, messages

_CHUNK_RULES = {"tokens": integer(1, 1_000_000), "overlap": integer(0, 1_000_000)}


def _chunks(key: str, value: Any) -> dict[str, int] | None:
    if isinstance(value, bool):
        return {} if value else None
    if not isinstance(value, dict):
        raise bad_value(key, 'true, or an object such as {"tokens": 200, "overlap": 20}', value)
    return dict(sorted(check_options(value, _CHUNK_RULES, "key of chunks").items()))


def _prompt(key: str, value: Any) -> str:
    return value if value == "" else short_text(key, value)


# The options that only a pretrained model takes.
INPUT_RULES: dict[str, Rule] = dict.fromkeys(("column", "query", "document"), short_text)
PREDICT_RULES: dict[str, Rule] = {**INPUT_RULES, "chunks": _chunks}
EMBED_RULES: dict[str, Rule] = {**PREDICT_RULES, "prompt": _prompt}


@contextlib.asynccontextmanager
async def _running(
    cluster: Cluster, stored: StoredPretrained, options: Json
) -> AsyncIterator[WorkerGroup]:
    name = await model_table.display_name(cluster.session, stored.table)
    async with running_job(cluster, Placement.from_options(options), PROGRAM, name) as group:
        yield group


async def _load(group: WorkerGroup, stored: StoredPretrained) -> messages.LoadedPretrained:
    await group.replace_failed_gpus()
    await group.confirm_devices()
    await group.ask(messages.ExpectFiles(stored.model.to_json()))
    async for piece in stored.state():
        await group.ask(messages.WriteFiles(piece))
    return (await group.ask(messages.LoadPretrained()))[min(group.workers)]


async def try_out(session: Session, stored: StoredPretrained) -> messages.LoadedPretrained:
    """Has one worker load the model on the CPU, and run it once."""
    cluster = await cluster_for(session)
    async with _running(cluster, stored, {"device": "cpu"}) as group:
        await group.start(idle=[segment.content for segment in cluster.segments[1:]])
        return await _load(group, stored)


@dataclass
class PretrainedJob:
    """A model and a source, both read under the same snapshot."""

    cluster: Cluster
    stored: StoredPretrained
    source: Source
    options: Json

    def inputs(self, unlikely: Collection[str] = ()) -> list[Column]:
        """The columns that the model reads. It takes an `unlikely` one only as a last resort."""
        model, source, options = self.stored.model, self.source, self.options
        is_pair = len(model.inputs) > 1
        for key in options.keys() & ({"column"} if is_pair else {"query", "document"}):
            named = '"query" and "document"' if is_pair else '"column"'
            raise MadgpuError(f'this model takes its input from {named}; leave "{key}" out')
        if is_pair:
            for name in model.inputs:
                if name not in options and name not in source.columns:
                    raise MadgpuError(
                        f"a cross-encoder reads the columns query and document, but "
                        f'{source.table.sql} has no {name}; name it with the option "{name}"',
                        errors.UNDEFINED_COLUMN,
                    )
            names = [options.get(name, name) for name in model.inputs]
        elif "column" in options:
            names = [options["column"]]
        else:
            keys = source.chosen(options["key"], "key") if "key" in options else source.key()
            suited = [n for n, c in source.columns.items() if inputs.can_read(model, c)]
            unlikely = [*unlikely, *(each.name for each in keys)]
            remedy = 'choose one with the option "column"'
            names = [inputs.choose(model, suited, source.table.sql, remedy, unlikely)]
        columns = list(map(source.named, names))
        for column in columns:
            if not inputs.can_read(model, column):
                raise MadgpuError(
                    f"the model takes {inputs.takes(model)}, but column {quote(column.name)} has "
                    f"the type {column.declared}; choose another column, or cast it in a view",
                    errors.WRONG_TYPE,
                )
        return columns

    async def write(
        self,
        output: str | None,
        read: Sequence[Column],
        kept: Sequence[Column],
        added: Added,
        form: messages.Form,
    ) -> int:
        """Stores the model's answers for the columns `read`, and returns the number of rows."""
        model, chunks = self.stored.model, self.options.get("chunks")
        if chunks is not None:
            if model.inputs != ["text"]:
                raise MadgpuError('"chunks" is for a model that reads one text; leave it out')
            added = [("chunk_index", "integer"), ("chunk", "text"), *added]
        prefix = prompts.prefix_for(model.prompts, self.options.get("prompt", "document"))
        computation = Computation(read, [self.stored.version, prefix, chunks])
        destination = await Destination.claim(
            self.cluster, self.source, output, kept, added, self.options, computation
        )
        if destination.is_current or (feed := await self._feed(destination.source)).is_empty:
            await destination.clear()
            return 0
        await self.stored.require_unchanged()
        async with _running(self.cluster, self.stored, self.options) as group:
            await feed.start(group)
            loaded, marker = await _load(group, self.stored), new_marker()
            await group.ask(messages.OpenInputs(marker.hex()))
            await feed.scan(group, marker, self._fields(marker, read, destination.kept))
            await group.ask(messages.AnswerInputs(form, bool(destination.kept), prefix, chunks))
            await destination.clear()
            rows = await destination.table.fill(group)
            await self._report(group, read, loaded)
            return rows

    async def _feed(self, source: Source) -> RowFeed:
        feed = await RowFeed.of(self.cluster, source)
        # Moving a row costs far less than running the model on it.
        sizes = [(feed.rows or {}).get(each.content, 0) for each in self.cluster.segments]
        if routing.sizes_skewed(sizes):
            feed.deal_among_all(self.cluster)
        return feed

    def _fields(self, marker: bytes, read: Sequence[Column], kept: Sequence[Column]) -> list[str]:
        """The SQL of a row's fields, as `OpenInputs` describes them."""
        start = f"pg_catalog.decode('{marker.hex()}', 'hex')"
        literal = self.source.literal([each.sql for each in kept])
        fields = [f"pg_catalog.byteacat({start}, pg_catalog.convert_to({literal}, 'UTF8'))"]
        is_chunked = self.options.get("chunks") is not None
        most = limits.CHUNKED_CHARACTERS if is_chunked else limits.PRETRAINED_CHARACTERS
        for column in read:
            value = f"pg_catalog.substr({column.sql}::pg_catalog.text, 1, {most})"
            value = f"pg_catalog.convert_to({value}, 'UTF8')"
            if self.stored.model.reads_pictures:
                value = Pictures(column.name, []).sql(column)
            present = f"pg_catalog.decode('{marker.hex()}00', 'hex')"
            fields.append(f"COALESCE(pg_catalog.byteacat({present}, {value}), {start})")
        return fields

    async def _report(
        self, group: WorkerGroup, read: Sequence[Column], loaded: messages.LoadedPretrained
    ) -> None:
        found = (await group.ask(messages.CountInputProblems())).values()
        notice, columns = group.session.notice, some_of([each.name for each in read])
        if cut := sum(each.cut for each in found):
            cause = f"the model reads only {loaded.most_tokens} tokens"
            if self.options.get("chunks") is not None:
                cause = f"only {limits.CHUNKED_CHARACTERS} characters of a text are read"
            elif len(read) == 1:
                cause += '; the option {"chunks": true} splits them instead'
            notice(f"{cut} texts in {columns} were cut, because {cause}")
        if missing := sum(each.missing for each in found):
            notice(f"{missing} rows have a NULL in {columns}, so their result is NULL")
        if unreadable := sum(each.unreadable for each in found):
            example = min(each.example for each in found if each.example is not None)
            notice(
                f"{unreadable} rows have an unreadable value in {columns}, so their result is "
                f"NULL; one is {example}"
            )
