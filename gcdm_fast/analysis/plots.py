"""The report's figures. Each is a matplotlib `Figure` that pyplot does not know of."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from gcdm_fast import fields
from gcdm_fast.analysis.complete import Analysis
from gcdm_fast.analysis.drawing import legible, shortened, styled
from gcdm_fast.analysis.rules import RULE_TITLES, RULES
from gcdm_fast.analysis.uncertainty import SIGNALS
from gcdm_fast.errors import InputError

Cost = Literal["macs", "seconds"]

_SIZE, _TALL = (4.6, 3.5), (4.6, 4.6)
_COSTS = {"macs": (1e-6, "Mean MACs (millions)"), "seconds": (1e3, "Mean time per image (ms)")}
_TOP_1 = "Top-1 (%)"
_MOST_CLASSES_DRAWN = 8
_MOST_EXITS_LABELLED = 10
_BASELINE: dict[str, Any] = {"color": "#333333", "linestyle": "--", "zorder": 3}
_OURS: dict[str, Any] = {"color": "C0", "linewidth": 2.2, "zorder": 4}
_ALONE_AND_FUSED: dict[str, dict[str, Any]] = {
    "plain": {"linestyle": "--", "linewidth": 0.8},
    "cdm": {},
}
_LOOKS: dict[str, dict[str, Any]] = {
    **{name: {"color": f"C{i}", "linewidth": 1} for i, name in enumerate(RULES[2:], 1)},
    **{name: {"color": f"C{i}"} for i, name in enumerate(list(SIGNALS)[1:])},
    "plain": _BASELINE,
    "softmax": _BASELINE,
    "cdm": _OURS,
}


@styled
def plot_anytime(analysis: Analysis) -> Figure:
    """Top-1 by exit, alone and fused, above the gain with its interval."""
    figure, top, bottom = _two_charts("Exit", _TOP_1, "Gain (points)")
    for name in ("plain", "cdm"):
        _by_exit(top, analysis.rules[name].accuracy, label=RULE_TITLES[name], **_LOOKS[name])
    top.legend()
    gains, exits = analysis.anytime.gain, np.arange(1, analysis.exits + 1)
    bottom.axhline(0, linewidth=1, **_BASELINE)
    bottom.vlines(exits, [gain.low for gain in gains], [gain.high for gain in gains])
    _by_exit(bottom, [gain.points for gain in gains], linestyle="")
    return figure


@styled
def plot_budget(analysis: Analysis, cost: Cost = "macs") -> Figure:
    """Each rule's budget curve, against mean "macs" or "seconds", above its gain on no fusion."""
    across = _COSTS[fields.choice("cost", cost, _COSTS)][1]
    figure, top, bottom = _two_charts(across, _TOP_1, "Gain (points)", _TALL)
    plain = _curve(analysis, "plain", cost)
    for name in analysis.rules:
        costs, accuracies = _curve(analysis, name, cost)
        top.plot(costs, accuracies, label=RULE_TITLES[name], **_LOOKS[name])
        unfused = np.interp(costs, plain[0], plain[1], left=np.nan, right=np.nan)
        bottom.plot(costs, accuracies - unfused, **_LOOKS[name])
    top.legend(ncols=2, loc="lower right", columnspacing=1)
    return figure


@styled
def plot_models(models: Mapping[str, Analysis], cost: Cost | None = None) -> Figure:
    """Several models, fused and alone: their budget curves by `cost`, or else top-1 by exit."""
    figure, axes = _chart(_COSTS[cost][1] if cost else "Exit", _TOP_1, _TALL)
    lines = []
    for index, analysis in enumerate(models.values()):
        for rule, look in _ALONE_AND_FUSED.items():
            if cost:
                axes.plot(*_curve(analysis, rule, cost), color=f"C{index}", **look)
            else:
                _by_exit(axes, analysis.rules[rule].accuracy, color=f"C{index}", **look)
        lines.append(axes.lines[-1])
    names = [f"{i}. {shortened(legible(name), 32)}" for i, name in enumerate(models, 1)]
    axes.legend(lines, names, title="Solid: CDM. Dashed: no fusion", title_fontsize=8)
    return figure


@styled
def plot_agreement(analysis: Analysis) -> Figure:
    """The share of images to which each two exits give the same label."""
    figure, axes = _chart("Exit", "Exit")
    matrix = np.array(analysis.diversity.agreement.matrix, dtype=float)
    edge = analysis.exits + 0.5
    edges = np.arange(0.5, edge + 1)
    cells = axes.pcolormesh(edges, edges, matrix, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    if analysis.exits > _MOST_EXITS_LABELLED:
        figure.colorbar(cells)
        return figure
    for (row, column), value in np.ndenumerate(matrix):
        color = "white" if value > 0.6 else "black"
        axes.text(column + 1, row + 1, f"{value:.2f}", ha="center", va="center", color=color)
    return figure


@styled
def plot_early_wins(analysis: Analysis) -> Figure:
    """Each exit's top-1 on the classes where an early one leads the last by most."""
    figure, axes = _chart("", _TOP_1)
    wins = analysis.early_wins.wins[:_MOST_CLASSES_DRAWN]
    if not wins:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "No early exit beats the last on any class", ha="center")
        return figure
    width = 0.8 / analysis.exits
    shades = colormaps["Blues"](np.linspace(0.3, 0.95, analysis.exits - 1))
    bars = []
    for index, color in enumerate([*shades, "C1"]):
        places = np.arange(len(wins)) - 0.4 + (index + 0.5) * width
        bars.append(axes.bar(places, [win.accuracy[index] for win in wins], width, color=color))
    names = [shortened(legible(analysis.class_name(win.label)), 15) for win in wins]
    axes.set_xticks(range(len(wins)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.grid(False, axis="x")
    keys = ["Exit 1 (later ones are darker)", "Last exit"]
    figure.legend([bars[0][0], bars[-1][0]], keys, loc="outside upper center", ncols=2)
    return figure


@styled
def plot_belief(analysis: Analysis) -> Figure:
    """Mean belief and uncertainty after each exit, with and without the balance term."""
    figure, top, bottom = _two_charts("Exits fused", "Mean belief", "Uncertainty")
    for name, steps in analysis.belief.items():
        color, title = _LOOKS[name]["color"], RULE_TITLES[name]
        _by_exit(top, steps.top_class, color=color, label=f"{title}: top class")
        _by_exit(top, steps.true_class, color=color, linestyle=":", label=f"{title}: true class")
        _by_exit(bottom, steps.uncertainty, color=color)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@styled
def plot_reliability(analysis: Analysis, exit_index: int = -1) -> Figure:
    """Accuracy against each confidence that is a probability, at one exit."""
    figure, axes = _chart("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for name, by_exit in analysis.uncertainty.items():
        if bins := by_exit[exit_index].calibration:
            title = SIGNALS[name].title
            axes.plot(bins.confidence, bins.accuracy, marker="o", label=title, **_LOOKS[name])
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@styled
def plot_risk_coverage(analysis: Analysis, exit_index: int = -1) -> Figure:
    """The error rate against the share of images answered, the most confident first."""
    figure, axes = _chart("Coverage (%)", "Risk: error rate (%)")
    for name, by_exit in analysis.uncertainty.items():
        curve = by_exit[exit_index].risk_coverage
        points = 100 * np.array([curve.coverage, curve.risk])
        axes.plot(*points, label=SIGNALS[name].title, **_LOOKS[name])
    axes.legend()
    return figure


def _chart(across: str, up: str, size: tuple[float, float] = _SIZE) -> tuple[Figure, Axes]:
    figure = Figure(size)
    return figure, figure.add_subplot(xlabel=across, ylabel=up)


def _two_charts(
    across: str, upper: str, lower: str, size: tuple[float, float] = _SIZE
) -> tuple[Figure, Axes, Axes]:
    figure = Figure(size)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.set(ylabel=upper)
    bottom.set(xlabel=across, ylabel=lower)
    return figure, top, bottom


def _by_exit(axes: Axes, values: Sequence[float | None], **look: Any) -> None:
    axes.plot(np.arange(1, len(values) + 1), np.array(values, dtype=float), marker="o", **look)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _curve(analysis: Analysis, rule: str, cost: Cost) -> NDArray[np.float64]:
    """Two rows: the costs, rising, and the accuracies."""
    curve = analysis.rules[rule].curve
    if curve is None or getattr(analysis, cost) is None:
        raise InputError(f"this curve needs an analysis that was given {cost}")
    scale = _COSTS[cost][0]
    return np.array(sorted((scale * getattr(point, cost), point.accuracy) for point in curve)).T
