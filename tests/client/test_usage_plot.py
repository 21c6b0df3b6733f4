from datetime import datetime, timedelta, timezone

import pytest

from madgpu.client import usage_plot

START = datetime(2025, 3, 1, tzinfo=timezone.utc)
GPUS = [{"hostname": "h", "gpu_index": n, "gpu_uuid": f"GPU-{n}"} for n in range(2)]


def period(uuid, state, role, fraction, first_hour, last_hour):
    start, end = (START + timedelta(hours=hour) for hour in (first_hour, last_hour))
    fields = {"gpu_uuid": uuid, "state": state, "username": role, "gpu_fraction": fraction}
    return {**fields, "started_at": start, "finished_at": end}


def test_each_period_is_a_bar_in_its_lane(tmp_path):
    figure = usage_plot.draw(
        GPUS,
        [
            period("GPU-0", "running", "ann", 0.5, 0, 4),
            period(None, "waiting", "$b^{$", None, 0, 1),
            period("GPU-0", "running", "$b^{$", 0.5, 1, 3),
            period("GPU-1", "drained", None, None, 2, 8),
            period("GPU-gone", "running", "ann", 1, 5, 6),
        ],
    )
    figure.savefig(tmp_path / "usage.png")
    (axes,) = figure.axes
    lanes = [label.get_text() for label in axes.get_yticklabels()]
    assert lanes == ["h GPU 0", "h GPU 1", "GPU-gone", "$b^{$ waiting"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["$b^{$", "ann", "drained"]
    boxes = [bars.get_paths()[0].get_extents() for bars in axes.collections]
    expected = [(4, -0.4, 0), (1, 2.6, 3.4), (2, 0, 0.4), (6, 0.6, 1.4), (1, 1.6, 2.4)]
    assert [(24 * b.width, b.y0, b.y1) for b in boxes] == list(map(pytest.approx, expected))
    colours = [tuple(bars.get_facecolor()[0]) for bars in axes.collections]
    assert colours[0] == colours[4] != colours[2]


def test_a_cluster_with_no_history_has_empty_lanes(tmp_path):
    figure = usage_plot.draw(GPUS, [])
    figure.savefig(tmp_path / "usage.png")
    assert len(figure.axes[0].get_yticklabels()) == 2 and not figure.axes[0].collections
