"""madgpu.predict and madgpu.evaluate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

from madgpu import errors
from madgpu.db.api.reports import as_row
from madgpu.db.coordinator import store
from madgpu.db.coordinator.cluster import CREW, Cluster, cluster_for
from madgpu.db.coordinator.madlib import open_source
from madgpu.db.coordinator.row_loader import Delivery, total
from madgpu.db.coordinator.source import Source
from madgpu.db.coordinator.store import Stored
from madgpu.db.coordinator.strategies import add_up
from madgpu.db.coordinator.worker_group import Crew, running_job
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Column, Table
from madgpu.db.runtime.names import quote
from madgpu.db.runtime.session import Row, Session
from madgpu.db.segment.service import SegmentService
from madgpu.errors import MadgpuError
from madgpu.model.architecture.step_size import is_small_step
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.options import parse_options
from madgpu.model.training_options import EVALUATE_RULES, PREDICT_RULES
from madgpu.placement.options import PLACEMENT_RULES, Placement

_USUAL_BATCH = 32


def _job(cluster: Cluster, placement: Placement, stored: Stored) -> AbstractContextManager[Crew]:
    model, name = stored.model, store.display_name(cluster.session, stored.table)
    # The scan sets a small model's pace, so the worker that trained it will do as it is.
    small = is_small_step(model.architecture, model.encoding.input_size, _USUAL_BATCH)
    return running_job(cluster, placement, name, threads="either" if small else "share")


def _load_model(crew: Crew, stored: Stored) -> None:
    crew.confirm_devices()
    crew.ask("build", payload=stored.state(weights_only=True), recipe=stored.model.recipe())


def evaluate(
    session: Session, name: str | None, source_name: str | None, options_json: str | None
) -> list[Row]:
    options = parse_options(options_json, {**PLACEMENT_RULES, **EVALUATE_RULES})
    placement = Placement.from_options(options)
    cluster = cluster_for(session, placement.workers)
    stored = Stored.named(session, name)
    encoding = stored.model.encoding
    with session.settings(cluster.job_settings()):
        source = open_source(session, source_name, "source")
        delivery = Delivery(cluster, source, encoding, "evaluate", options.get("nulls") == "skip")
        encoding.shapes_for(stored.model.architecture)
        with _job(cluster, placement, stored) as crew:
            delivery.start(crew)
            accounts = delivery.run(crew, "evaluate")
            _load_model(crew, stored)
            tally = add_up(crew.ask("evaluate", dataset="evaluate").values())
            unseen = total(accounts, "unseen")
            report = crew.ask_one(min(crew.workers), "report", tally=tally, unseen=unseen).header
    return [as_row({**report, "rows": round(tally[1]) + unseen})]


def _kept_columns(source: Source, keep: str | None, encoding: Encoding) -> list[Column]:
    if keep is not None:
        return source.listed(keep, "keep") if keep.strip() else []
    features = {feature.name for feature in encoding.features}
    return [column for column in source.columns.values() if column.name not in features]


def _output_columns(session: Session, kept: list[Column], encoding: Encoding) -> str:
    columns = [(column.name, column.declared) for column in kept]
    for label in encoding.labels:
        suffix = f"_{label.name}" if len(encoding.labels) > 1 else ""
        label_type = catalog.named_type(session, label.type_schema, label.type_name)
        if label_type is None:
            session.notice(f"the label's type, {label.type_name}, is gone: predictions are text")
        columns.append((f"prediction{suffix}", label_type or "text"))
        if label.values is not None:
            columns += [(f"confidence{suffix}", "real"), (f"probabilities{suffix}", "real[]")]
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise MadgpuError(
                f"the output would have two columns called {quote(name)}; list the others in keep"
            )
    return ", ".join(f"{quote(name)} {declared}" for name, declared in columns)


def _create_output(
    cluster: Cluster, name: str | None, columns: str, replace: bool, source: Table
) -> Table:
    session = cluster.session
    table = catalog.target(session, name, "output")
    if table.oid is not None:
        if not replace:
            raise MadgpuError(
                f'output {table.sql} already exists; drop it, or give {{"replace": true}}',
                errors.DUPLICATE_TABLE,
            )
        if table.oid == source.oid or store.model_tables(session, table):
            raise MadgpuError(f"output {table.sql} is the source or a model; choose another name")
        session.rows(f"DROP TABLE {table.sql}")
    session.rows(f"CREATE TABLE {table.sql} ({columns}){cluster.distribution}")
    return catalog.existing(session, table.sql, "output")


def predict(
    session: Session,
    name: str | None,
    source_name: str | None,
    output_name: str | None,
    keep: str | None,
    options_json: str | None,
) -> int:
    options = parse_options(options_json, {**PLACEMENT_RULES, **PREDICT_RULES})
    placement = Placement.from_options(options)
    cluster = cluster_for(session, placement.workers)
    stored = Stored.named(session, name)
    encoding = stored.model.encoding
    with session.settings(cluster.job_settings()):
        source = open_source(session, source_name, "source")
        kept = _kept_columns(source, keep, encoding)
        delivery = Delivery(cluster, source, encoding, "predict", skip=False)
        encoding.shapes_for(stored.model.architecture)
        columns = _output_columns(session, kept, encoding)
        output = _create_output(
            cluster, output_name, columns, options.get("replace", False), source.table
        )
        if delivery.survey.empty:
            return 0
        with _job(cluster, placement, stored) as crew:
            delivery.start(crew)
            delivery.run(crew, "predict", keep=[column.name for column in kept])
            _load_model(crew, stored)
            each, worker = cluster.on_each(sorted(crew.workers))
            # OFFSET 0 keeps the planner from repeating a step for each of the row's columns.
            return session.change(
                f"INSERT INTO {output.sql} SELECT (r).* FROM (SELECT line::{output.sql} AS r FROM"
                " (SELECT unnest(lines) AS line FROM"
                f" (SELECT madgpu._predictions('{CREW}', {worker}, {bool(kept)}) AS lines"
                f" FROM {each} OFFSET 0) AS pieces OFFSET 0) AS lines OFFSET 0) AS records"
            )


def predictions(session: Session, crew: str, worker: int, keeps: bool) -> Iterator[list[str]]:
    """Runs where the worker does. Each item is a batch of the output table's rows, as literals."""
    service = SegmentService(session, crew)
    while piece := service.serve("predict", {worker: {"keeps": keeps}}, b"")[worker].payload:
        yield piece.decode().split("\0")
