"""Opens a model of either kind together with its source."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from madgpu.common.errors import MadgpuError
from madgpu.common.options import Rule, parse_options, short_text
from madgpu.db.coordinator.inference import pretrained_job, pretrained_scores
from madgpu.db.coordinator.inference.model_job import ModelJob
from madgpu.db.coordinator.inference.pretrained_job import PretrainedJob
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.sources.opening import open_source
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored
from madgpu.db.runtime.session import Session
from madgpu.devices.placement.options import Placement
from madgpu.worker.workloads.keras import JOB_RULES


async def open_job(
    session: Session,
    model: str | None,
    source: str | None,
    options: str | None,
    rules: Mapping[str, Rule],
    pretrained_rules: Mapping[str, Rule],
    keras_only: Collection[str] = ("backend", "layer", "nulls"),
) -> ModelJob | PretrainedJob:
    """`pretrained_rules` has the further options that a pretrained model takes."""
    given = parse_options(options, {**JOB_RULES, **pretrained_rules, **rules})
    cluster = await cluster_for(session, Placement.from_options(given).workers)
    table = await model_table.lock_model(session, model)
    cluster.prepare_scans()
    opened = await open_source(session, source, "source")
    stored = await model_table.read_any(session, table)
    if isinstance(stored, Stored):
        for key in given.keys() & (pretrained_rules.keys() - rules.keys()):
            raise MadgpuError(
                f'"{key}" is for pretrained models, and this is not one; leave it out'
            )
        return await ModelJob.of(cluster, stored, opened, given)
    for key in given.keys() & keras_only:
        raise MadgpuError(f'"{key}" is for Keras models, and this one is pretrained; leave it out')
    return PretrainedJob(cluster, stored, opened, given)


async def open_labelled(
    session: Session,
    model: str | None,
    source: str | None,
    options: str | None,
    rules: Mapping[str, Rule],
) -> ModelJob:
    """Opens a job that compares the model's answers with the source's labels."""
    more = {**pretrained_job.INPUT_RULES, "label": short_text}
    job = await open_job(session, model, source, options, rules, more, keras_only=())
    return job if isinstance(job, ModelJob) else await pretrained_scores.as_keras_job(job)
