"""Times `embed` with an embedder of BERT's size, beside the bare library.

The machine may have no network, so the model has random weights. The library runs in a process of
its own, which frees the GPU when it ends.
"""

from __future__ import annotations

import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from madgpu.client import pretrained
from madgpu.client.session import Session
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Failed, Report

NAME = "embedder"
_PACKAGES = ("torch", "transformers", "sentence_transformers")
_WORDS = [f"w{n}" for n in range(30_000)]
# A rehearsal on the CPU has a smaller model, and fewer texts.
_SMALL = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 96}
_COMPARED = 200


def _texts(simulated: bool) -> list[str]:
    chance = random.Random(0)
    count = _COMPARED if simulated else 20_000
    return [" ".join(chance.choices(_WORDS, k=chance.randint(10, 250))) for _ in range(count)]


def _make_and_time(folder: Path, simulated: bool) -> float:
    """Writes the model and the first texts' vectors, and returns the seconds of `encode`."""
    import transformers
    from sentence_transformers import SentenceTransformer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    config = transformers.BertConfig(vocab_size=len(tokens), **(_SMALL if simulated else {}))
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}).save_pretrained(folder)
    model = SentenceTransformer(str(folder), device="cpu" if simulated else "cuda")
    texts = _texts(simulated)
    np.save(folder / "expected.npy", model.encode(texts[:_COMPARED]))
    started = time.monotonic()
    model.encode(texts)
    return time.monotonic() - started


def _library_seconds(folder: str, gpu: Row, seconds: float) -> float:
    visible = "" if gpu["simulated"] else gpu["gpu_uuid"]
    done = subprocess.run(
        [sys.executable, "-I", "-m", __name__, folder, json.dumps(gpu["simulated"])],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": visible, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    if done.returncode:
        raise Failed(f"the bare library failed: {done.stderr[-1000:]}")
    return float(done.stdout.splitlines()[-1])


def _embed_seconds(database: Database, source: str) -> float:
    started = time.monotonic()
    options = {"device": "gpu", "replace": True}
    database.rows("SELECT madgpu.embed('embedder', %s, 'vectors', 'id', %s)", source, options)
    return time.monotonic() - started


def check(database: Database, report: Report, gpu: Row) -> None:
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        return report.note("skip", NAME, f"it needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="madgpu-") as folder:
        try:
            theirs = _library_seconds(folder, gpu, report.seconds_left)
        except subprocess.TimeoutExpired:
            return report.note("skip", NAME, f"out of time; run it alone, with --time {NAME}")
        expected = np.load(Path(folder, "expected.npy"))
        pretrained.import_pretrained(Session(database.connection), NAME, folder, {})
    texts = _texts(gpu["simulated"])
    database.rows("CREATE TABLE texts (id int, body text)")
    with database.connection.cursor().copy("COPY texts FROM STDIN") as copy:
        for row in enumerate(texts):
            copy.write_row(row)
    database.rows("CREATE VIEW one_text AS SELECT * FROM texts LIMIT 1")
    start_up, ours = (_embed_seconds(database, source) for source in ("one_text", "texts"))
    rows = database.rows(f"SELECT embedding FROM vectors ORDER BY id LIMIT {_COMPARED}")
    found = np.array([row["embedding"] for row in rows], float)
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    cosine = ((found * expected).sum(axis=1) / lengths).min()
    report.check("an embedder's vectors", cosine >= 0.9999, f"the lowest cosine is {cosine:.6f}")
    target = "no target for a rehearsal" if gpu["simulated"] else "target 1.1"
    report.note(
        "slow" if not gpu["simulated"] and ours / theirs > 1.1 else "time",
        NAME,
        f"{ours / theirs:.2f} of the time ({target}): {len(texts) / ours:,.0f} texts/s, the bare "
        f"library {len(texts) / theirs:,.0f}; a job of one text takes {start_up:.1f} s",
    )


if __name__ == "__main__":
    print(_make_and_time(Path(sys.argv[1]), json.loads(sys.argv[2])))
