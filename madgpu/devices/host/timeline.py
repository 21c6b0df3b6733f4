"""The periods that one job has spent waiting, or holding the same GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from madgpu.devices.placement.fairness import QUEUED, Claim, Phase

# A period is [start, end, GPUs], where GPUs has the fractions by UUID. It is empty while the job
# waits, and the end is None while the period lasts.
Period = Sequence[Any]


def continued(periods: Sequence[Period], claim: Claim, now: float) -> list[Period]:
    """The job's periods once it has made this claim."""
    is_shown = claim.phase in QUEUED or (claim.phase == Phase.RUNNING and claim.gpus)
    gpus = dict(claim.gpus) if claim.phase == Phase.RUNNING else {}
    now, earlier = round(now, 3), list(periods)
    if earlier and earlier[-1][1] is None:
        start, _, held = earlier[-1]
        if is_shown and held == gpus:
            return earlier
        earlier[-1] = start, now, held
    return [*earlier, (now, None, gpus)] if is_shown else earlier


def gpu_uuids(periods: Sequence[Period]) -> list[str]:
    return sorted({uuid for _, _, gpus in periods for uuid in gpus})


def rows(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The job's rows of the view gpu_timeline."""
    for start, end, gpus in job.get("periods", ()):
        for uuid, fraction in gpus.items() or [(None, None)]:
            yield {
                "gpu_uuid": uuid,
                "state": "running" if uuid else "waiting",
                "job_id": job["job_id"],
                "username": job["username"],
                "gpu_fraction": fraction,
                "started_at": start,
                "finished_at": end,
            }
