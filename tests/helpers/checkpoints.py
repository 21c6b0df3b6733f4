"""Looks at a background job's checkpoint, in the coordinator's files."""

import re

from tests.helpers.database import eventually

CHECKPOINTS = """
import glob, time
found = glob.glob(installation().cache_dir + '/madgpu-*/checkpoints/*-{}-*/manifest.json')
"""


def on_checkpoints(db, job, code):
    return db.probe_coordinator(CHECKPOINTS.format(job.id) + code)


def saved(db, job):
    found = on_checkpoints(db, job, "result = [json.load(open(p))['progress'] for p in found]")
    return found[0] if found else None


def has_saved(db, job, epochs):
    eventually(lambda: (p := saved(db, job)) and len(p["loop"]["history"]) >= epochs)


def resumed_after(job):
    (notice,) = job.said("resuming")
    return int(re.search(r"\d+", notice)[0])
