"""Line charts as SVG coordinates. SVG keeps labels as text, and needs no font files."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2q.geometry.boxes import FloatArray

MetricHistory = dict[str, FloatArray]  # [2, N] for each logged name: iterations and values

_MAX_POINT_COUNT = 300


class Chart(NamedTuple):
    """Coordinates range from 0 to 100, with y pointing down."""

    lines: dict[str, str]  # name -> an SVG polyline's points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def build_line_chart(lines: Mapping[str, tuple[FloatArray, FloatArray]], x_max: float, y_max: float) -> Chart:
    """Plot `lines`, each a pair of arrays `[N]`, on axes from 0 to `x_max` and `y_max`."""
    points = {}
    for name, (x, y) in lines.items():
        indices = np.linspace(0, len(x) - 1, min(len(x), _MAX_POINT_COUNT)).round().astype(int)
        chart_x, chart_y = 100 * x[indices] / x_max, 100 - 100 * y[indices] / y_max
        points[name] = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(chart_x, chart_y, strict=True))
    return Chart(points, _compute_ticks(x_max), [(100 - y, text) for y, text in _compute_ticks(y_max)])


def _compute_ticks(limit: float) -> list[tuple[float, str]]:
    unit = 10 ** math.floor(math.log10(limit / 4))
    step = next(unit * multiple for multiple in (1, 2.5, 5, 10) if limit / (unit * multiple) <= 4)
    return [(100 * value / limit, f"{value:,.8g}") for value in np.arange(0, limit * 1.0001, step)]


def read_metric_history(metrics_file: Path) -> MetricHistory:
    """Read a run's `metrics.json`, which has one JSON object per line."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in metrics_file.read_text(encoding="utf-8").splitlines():
        try:
            record = json.loads(line)
        except json.JSONDecodeError:  # a killed run can leave a truncated line
            continue
        for name, value in record.items():
            if math.isfinite(value):
                series[name][record["iteration"]] = value  # a resumed run's values replace the earlier ones
    return {name: np.array(sorted(values.items()), np.float64).T for name, values in series.items()}


def build_loss_charts(history: MetricHistory) -> dict[str, Chart]:
    charts = {}
    names = [name for name in history if "loss" in name and not name[-1].isdigit()]  # no auxiliary losses
    for name in sorted(names, key=lambda name: (name != "total_loss", name)):
        x, y = history[name]
        if len(x) < 2:  # a line needs two points
            continue
        # Clip the y axis, which the losses of the first iterations would dominate.
        y_max = min(y.max(), 3 * np.median(y)) or y.max()
        charts[name] = build_line_chart({name: (x, y)}, max(x[-1], 1), 1.05 * y_max if y_max > 0 else 1)
    return charts


def build_validation_chart(history: MetricHistory) -> Chart | None:
    """Return None if the run was validated fewer than two times."""
    lines = {name: history.get(f"rotated/{name}", np.zeros((2, 0))) for name in ("AP50", "AP75", "AP50:95")}
    if len(iterations := lines["AP50"][0]) < 2:
        return None
    return build_line_chart({name: (x, y) for name, (x, y) in lines.items()}, iterations[-1], 100)
