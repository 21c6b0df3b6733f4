"""Beyond its number of points a curve is thinned, which must cost next to nothing."""

import numpy as np
import pytest
from sklearn import metrics as sk

from madgpu.worker.workloads.keras.metrics.decisions import Curve


@pytest.mark.parametrize("share", [0.5, 0.001])
@pytest.mark.parametrize(
    ("kind", "reference"), [("ROC", sk.roc_auc_score), ("PR", sk.average_precision_score)]
)
def test_a_large_curve_over_many_shards(share, kind, reference):
    generator = np.random.default_rng(0)
    truth = generator.random(400_000) < share
    scores = 1 / (1 + np.exp(-generator.normal(2 * truth)))
    curve = Curve({"class_name": "AUC", "config": {"curve": kind}}, None)
    shards = np.array_split(np.array([scores, truth, ~truth], float), 5, axis=1)
    merged = curve.merge([curve.merge([shard]) for shard in shards])
    assert merged.shape[1] <= 2**14
    assert curve.result(merged) == pytest.approx(reference(truth, scores), abs=1e-4)
