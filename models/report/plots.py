"""The report's plots, as inline SVG images."""

import base64
import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import pairwise
from typing import Any, Concatenate

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from models.dataset.rows import SelectionStep
from models.validation.concordance import compute_wilson_interval
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import compute_net_benefit, compute_roc_curve, estimate_survival

BLUE, ORANGE, GRAY = "#1f6fb2", "#d9731a", "#8a8f98"
PLOT_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={[BLUE, ORANGE]})",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "prognode",
    # Column names are user input and must not be parsed as mathtext.
    "text.parse_math": False,
}
MAX_LABEL_LENGTH = 58
SVG_URI_PREFIX = "data:image/svg+xml;base64,"


def render_as_svg[**P](plot_function: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Decorate `plot_function` to supply its axes and return the figure as an SVG data URI."""

    @wraps(plot_function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(PLOT_STYLE):
            figure = Figure(figsize=(4.2, 3.6), layout="constrained")
            plot_function(figure.subplots(), *args, **kwargs)
            buffer = io.BytesIO()
            figure.savefig(
                buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
            )
        return SVG_URI_PREFIX + base64.b64encode(buffer.getvalue()).decode()

    return wrapper


@render_as_svg
def plot_roc_curves(
    axes: Axes, probabilities: Mapping[str, np.ndarray], outcome: PatientOutcomes
) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GRAY)
    for name, probability in probabilities.items():
        false_positive_rate, true_positive_rate, _ = compute_roc_curve(probability, outcome)
        axes.plot([0, *false_positive_rate], [0, *true_positive_rate], label=name)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.01))
    axes.legend(loc="lower right")


@render_as_svg
def plot_calibration(
    axes: Axes, probability: np.ndarray, outcome: PatientOutcomes, patients: np.ndarray
) -> None:
    """Plot observed against predicted risk, in up to ten quantile bins."""
    weights, labels = outcome.weights, outcome.labels
    bin_count = int(np.clip(len(probability) // 25, 3, 10))
    edges = np.quantile(probability, np.linspace(0, 1, bin_count + 1)[1:-1])
    groups = np.searchsorted(edges, probability)
    axes.plot([0, 1], [0, 1], ":", color=GRAY)
    for group in np.unique(groups[weights > 0]):
        rows = groups == group
        observed = float(np.average(labels[rows], weights=weights[rows]))
        predicted = probability[rows].mean()
        axes.vlines(
            predicted,
            *compute_wilson_interval(observed, len(set(patients[rows & (weights > 0)]))),
            color=BLUE,
        )
        axes.plot(predicted, observed, "o", color=BLUE, markersize=5, clip_on=False)
    axes.set(xlabel="Predicted probability", ylabel="Observed share", xlim=(0, 1), ylim=(0, 1))


@render_as_svg
def plot_decision_curves(
    axes: Axes, probabilities: Mapping[str, np.ndarray], outcome: PatientOutcomes
) -> None:
    thresholds = np.linspace(0.02, 0.9, 45)
    for name, probability in probabilities.items():
        axes.plot(thresholds, compute_net_benefit(probability, outcome, thresholds), label=name)
    treat_all_benefit = compute_net_benefit(np.ones(len(outcome.events)), outcome, thresholds)
    axes.plot(thresholds, treat_all_benefit, "--", color=GRAY, label="Call everyone positive")
    axes.axhline(0, color=GRAY, linestyle=":", label="Call no one positive")
    prevalence = outcome.prevalence
    axes.set(
        xlabel="Threshold probability",
        ylabel="Net benefit",
        ylim=(-0.2 * prevalence, 1.35 * prevalence),
    )
    axes.legend(loc="upper right", fontsize=8)


@render_as_svg
def plot_kaplan_meier(axes: Axes, high_risk: np.ndarray, outcome: PatientOutcomes) -> None:
    assert outcome.years is not None
    for name, rows in (("Low risk", ~high_risk), ("High risk", high_risk)):
        # A fixed time grid keeps individual event times out of the report.
        times = np.linspace(0, outcome.years[rows].max(), 200)
        survival, low, high = estimate_survival(outcome.select_rows(rows), times)
        axes.step(times, survival, where="post", label=f"{name} ({rows.sum()})")
        axes.fill_between(times, low, high, step="post", alpha=0.2, linewidth=0)
    axes.set(xlabel="Years", ylabel="Share without the event", ylim=(0, 1.01), xlim=(0, None))
    axes.legend(loc="lower left")


@render_as_svg
def plot_correlations(axes: Axes, names: Sequence[str], matrix: np.ndarray) -> None:
    _resize_for_labels(axes, names)
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    tick_labels = range(1, len(names) + 1)
    axes.set_xticks(range(len(names)), map(str, tick_labels))
    axes.set_yticks(
        range(len(names)), [f"{_truncate_label(n)}  {index}" for index, n in enumerate(names, 1)]
    )
    axes.figure.colorbar(image, label="Pearson's r", aspect=30)


@render_as_svg
def plot_shap_values(
    axes: Axes, names: Sequence[str], effects: np.ndarray, ranks: np.ndarray
) -> None:
    """Plot one point per patient and input, colored by the rank of the input value."""
    _resize_for_labels(axes, names)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, effects.shape)
    y_positions = np.arange(len(names)) + jitter
    axes.axvline(0, color=GRAY, linewidth=0.8)
    scatter = axes.scatter(
        effects, y_positions, c=ranks, cmap="coolwarm", s=12, vmin=0, vmax=1, linewidths=0
    )
    axes.set_yticks(range(len(names)), map(_truncate_label, names))
    axes.set(
        xlabel="SHAP value: lowers the probability ← 0 → raises it", ylim=(len(names) - 0.5, -0.5)
    )
    axes.figure.colorbar(scatter, label="The input's value", aspect=30).set_ticks(
        [0, 1], labels=["low", "high"]
    )


@render_as_svg
def plot_patient_flow(axes: Axes, steps: Sequence[SelectionStep], event_count: int) -> None:
    """Draw a box for the complete table and one after each exclusion, with the reasons beside."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    counts = [f"{step.patient_count} patients, {step.row_count} rows" for step in steps]
    labels = [f"In the table\n{counts[0]}", *counts[1:-1]]
    labels.append(f"Analysed\n{counts[-1]}\n{event_count} with the event")
    figure.set_size_inches(4.6, 1.05 * len(labels))
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.6, -0.4))
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": BLUE}
    for index, label in enumerate(labels):
        axes.text(0.22, index, label, ha="center", va="center", bbox=box)
    axes.plot([0.22, 0.22], [0, len(labels) - 1], color=GRAY, zorder=0)
    for index, (previous, step) in enumerate(pairwise(steps)):
        text = (
            f"Left out: {previous.patient_count - step.patient_count} patients, "
            f"{previous.row_count - step.row_count} rows\n{textwrap.fill(f'as {step.reason}', 36)}"
        )
        axes.plot([0.22, 0.48], [index + 0.5] * 2, color=GRAY, zorder=0)
        axes.text(0.48, index + 0.5, text, va="center", bbox=box | {"edgecolor": ORANGE})


def _resize_for_labels(axes: Axes, names: Sequence[str]) -> None:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.set_size_inches(9.5, max(2.0, 1 + 0.26 * len(names)))


def _truncate_label(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[:24]}…{name[25 - MAX_LABEL_LENGTH :]}"
