"""The columns that predict writes, and its notices about rows that got no prediction."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from madgpu.common.columns import Column
from madgpu.common.sql_names import quote
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Session
from madgpu.model.encoders.base import Encoder
from madgpu.worker.workloads.keras.messages.inference import CountUnanswered


def kept_columns(source: Source, inputs: Collection[str], keep: str | None) -> list[Column]:
    if keep is not None:
        return source.listed(keep, "keep") if keep.strip() else []
    return [column for column in source.columns.values() if column.name not in inputs]


async def prediction_columns(session: Session, labels: Sequence[Encoder]) -> list[tuple[str, str]]:
    columns = []
    for label in labels:
        suffix = f"_{label.name}" if len(labels) > 1 else ""
        label_type = await catalog.named_type(session, label.type_schema, label.type_name)
        if label_type is None:
            session.notice(f"the label's type, {label.type_name}, is gone: predictions are text")
        columns.append((f"prediction{suffix}", label_type or "text"))
        if label.has_classes:
            columns += [(f"confidence{suffix}", "real"), (f"probabilities{suffix}", "real[]")]
    return columns


async def report_unanswered(group: WorkerGroup) -> None:
    session, replies = group.session, (await group.ask(CountUnanswered())).values()
    for column in sorted({column for reply in replies for column in reply.bad_ids}):
        found = [reply.bad_ids[column] for reply in replies if column in reply.bad_ids]
        session.notice(
            f"{sum(count for count, _ in found)} rows have no prediction, because column "
            f"{quote(column)} has an id outside its embedding, such as {found[0][1]}"
        )
    if count := sum(reply.not_finite for reply in replies):
        session.notice(
            f"{count} rows have no prediction, because the model's output is not finite for them; "
            "look for features far outside the training rows' range"
        )
