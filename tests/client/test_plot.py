import pytest

from madgpu import MadgpuError
from madgpu.client.plot import draw

HISTORY = [
    {"epoch": 1, "loss": 0.9, "metrics": {"mae": 3}, "val_loss": 1.1, "val_metrics": {"mae": 4}},
    {"epoch": 2, "loss": 0.5, "metrics": {"mae": 2}, "val_loss": 0.8, "val_metrics": {"mae": None}},
]
GPUS = [{"hostname": "sdw1", "gpu_index": 3, "gpu_uuid": "GPU-a"}]


def trial(number, *stays):
    placements = [{"segment_id": 0, "device": d, "start": a, "end": b} for d, a, b in stays]
    return {"trial": number, "state": "complete", "best": number == 0, "placements": placements}


def test_each_measure_has_a_training_and_a_validation_curve():
    figure = draw("$odd^$name$", HISTORY, [], [])
    figure.draw_without_rendering()
    curves = {
        axes.get_ylabel(): {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        for axes in figure.axes
    }
    assert curves == {
        "loss": {"training": [0.9, 0.5], "validation": [1.1, 0.8]},
        "mae": {"training": [3, 2], "validation": [4]},
    }


def test_trials_that_share_a_gpu_get_lanes_and_a_moved_trial_shows_on_both_devices():
    trials = [
        trial(0, ("GPU-a", 0, 2), ("GPU-a", 2, 4)),
        trial(1, ("GPU-a", 1, 3), ("cpu", 3, 5)),
        trial(2, ("GPU-a", 4, 6)),
    ]
    timeline = draw("m", HISTORY, trials, GPUS).axes[-1]
    assert [tick.get_text() for tick in timeline.get_yticklabels()] == [
        "sdw1 GPU 3",
        "segment 0 CPU",
    ]
    bars = [(round(bar.get_center()[1]), bar.get_x(), bar.get_width()) for bar in timeline.patches]
    assert bars == [(0, 0, 4), (0, 4, 2), (1, 1, 2), (2, 3, 2)]
    assert [label.get_text() for label in timeline.texts] == ["0", "2", "1", "1"]


def test_a_model_without_history_is_explained():
    with pytest.raises(MadgpuError, match="no training history"):
        draw("imported", [], [], [])
