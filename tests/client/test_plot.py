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


def test_the_kept_epoch_is_marked_on_each_curve():
    for axes in draw("m", HISTORY, [], [], kept_epoch=2).axes:
        assert (axes.lines[-1].get_label(), axes.lines[-1].get_xdata()[0]) == ("kept: epoch 2", 2)


def test_reports_are_drawn_from_their_rows_even_without_a_history():
    cells = [("$a$", "$a$", 7), ("$a$", "b", 2), ("b", "b", 5)]
    reports = {
        "feature_importance": [{"feature": "x", "importance": 0.4, "deviation": 0.1}],
        "confusion_matrix": [dict(zip(("actual", "predicted", "rows"), cell)) for cell in cells],
        "class_report": [
            {"class": "b", "rows": 5, "precision": 0.7, "recall": 1, "f1": 0.8, "auc": None}
        ],
        "thresholds": [
            {"threshold": 0.5, "precision": 0.7, "recall": 1, "false_positive_rate": None}
        ],
    }
    figure = draw("imported", [], [], [], reports=reports)
    figure.draw_without_rendering()
    importance, confusion, classes, thresholds = figure.axes
    assert [bar.get_width() for bar in importance.patches] == [0.4]
    assert [text.get_text() for text in confusion.texts] == ["7", "2", "0", "5"]
    assert [bar.get_width() for bar in classes.patches] == pytest.approx([0.7, 1, 0.8, 0])
    assert list(thresholds.lines[0].get_xydata()[0]) == [0.5, 0.7]


def test_a_model_without_history_is_explained():
    with pytest.raises(MadgpuError, match="no training history"):
        draw("imported", [], [], [])
