"""Pictures of acceptance, of training and of a draft. Each draws on `ax`, or on a new figure, and returns its axes."""

import json
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dflash_jax import checks
from dflash_jax.analysis.bench_report import BenchReport, acceptance
from dflash_jax.analysis.tracing import Trace
from dflash_jax.engine import Completion
from dflash_jax.models.checkpoint import Source, read_json
from dflash_jax.training.folder import REPORT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METRICS = {"loss": "loss", "tau": "tokens a round, held out", "gradient_norm": "gradient norm"}
_METRICS |= {"learning_rate": "learning rate"}
# The face and edge of a node's box. Its text is black, so these serve any style.
_ANCHOR, _ACCEPTED = ("#dddddd", "#555555"), ("#b8e6d5", "#009e73")
_REJECTED, _OWN = ("white", "#aaaaaa"), ("#fbe3ad", "#e69f00")
_LONGEST_LABEL = 14


def plot_acceptance(
    results: Sequence[Completion | Trace] | Completion | Trace | BenchReport,
    *,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The share of rounds that accepted a draft at each position. A `BenchReport` gives a line for each drafter."""
    label = "" if label is None else str(label)
    if isinstance(results, BenchReport):
        lines = {f"{label} {each.name}".strip(): each.acceptance for each in results.decoders[1:]}
    else:
        lines = {label: acceptance(_round_lengths(results))}
    ax = _axes(ax)
    for name, shares in lines.items():
        # Each line ends at the first position that no round reached.
        ax.plot(np.arange(len(shares) + 1) + 1, 100 * np.array([*shares, 0]), "o-", label=name, clip_on=False)
    ax.set(xlabel="draft position", ylabel="rounds that accept it (%)", ylim=(0, 100))
    return _finish(ax)


def plot_training(
    folder: Source, metric: str = "loss", *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A run's "loss", "tau", "gradient_norm" or "learning_rate" by step. The run need not have finished."""
    if metric not in _METRICS:
        raise ValueError(f"metric must be one of {', '.join(_METRICS)}, not {metric!r}")
    points = [(row["step"], row[metric]) for row in _metrics(Path(folder).expanduser()) if metric in row]
    if not points:
        raise ValueError(f"the run in {folder} has not measured {metric} yet")
    ax = _axes(ax)
    ax.plot(*np.transpose(points), "o-" if metric == "tau" or len(points) == 1 else "-", label=label)
    ax.set(xlabel="step", ylabel=_METRICS[metric])
    return _finish(ax)


def plot_tree(trace: Trace, round: int = 0, *, ax: "Axes | None" = None) -> "Axes":
    """One round's draft, from its grey anchor. The accepted path is green, and the token that follows it is amber."""
    if not isinstance(trace, Trace):
        raise ValueError(f"plot_tree takes one Trace, not a {type(trace).__name__}")
    if not (rounds := len(trace.counts)):
        raise ValueError("this trace has no rounds: its output ended at its first token")
    round = checks.integer("round", round, -rounds, rounds - 1) % rounds
    last, own = trace.path[round, trace.counts[round] - 1], trace.token_ids[trace.counts[: round + 1].sum()]
    tokens, parents = [*trace.tokens[round], own], [*trace.parents[round], last]
    colours = [_ANCHOR, *(_ACCEPTED if each else _REJECTED for each in trace.accepted[round, 1:]), _OWN]
    labels = [_visible(trace.spellings[token]) for token in tokens]

    x, y = _layout(parents, [len(each) + 4 for each in labels])
    ax = _axes(ax, figsize=(max(x.max() + _LONGEST_LABEL, 40) * 0.085, 0.3 * y.max() + 1))
    for node, (parent, text, (face, edge)) in enumerate(zip(parents, labels, colours, strict=True)):
        if node:  # Down from the parent and then across, so that no line runs through another box.
            taken = (face, edge) != _REJECTED
            style: dict[str, Any] = {"color": edge, "linewidth": 1 + 1.5 * taken, "zorder": 1 + taken}
            ax.plot(x[[parent, parent, node]], y[[parent, node, node]], **style)
        box = {"boxstyle": "round,pad=0.3", "facecolor": face, "edgecolor": edge}
        font: dict[str, Any] = {"family": "monospace", "size": 9, "color": "black"}
        _as_typed(ax.text(x[node], y[node], text, ha="center", va="center", bbox=box, **font))
    ax.set(xlim=(-len(labels[0]) / 2 - 2, x.max() + _LONGEST_LABEL / 2), ylim=(y.max() + 0.6, -0.6))
    ax.set_title(f"{trace.counts[round] - 1} of {len(tokens) - 2} drafts accepted", loc="left", size=10)
    ax.set_axis_off()
    return ax


def _round_lengths(results: Any) -> list[int]:
    results = results if isinstance(results, Sequence) else [results]
    if strays := [each for each in results if not isinstance(each, Completion | Trace)]:
        raise ValueError(f"expected completions, traces or a BenchReport, not a {type(strays[0]).__name__}")
    lengths = [int(n) for each in results for n in (each.counts if isinstance(each, Trace) else each.accept_lengths)]
    if not lengths:
        raise ValueError("there are no rounds to plot")
    return lengths


def _metrics(folder: Path) -> list[dict[str, Any]]:
    if not (path := folder / "metrics.jsonl").is_file():
        raise FileNotFoundError(f"{folder} holds no {path.name}; give the folder that train wrote")
    rows = []
    # What follows the last newline is still being written.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        with checks.about(f"{path}, line {number}: "):
            if not isinstance(row := json.loads(line), dict) or not isinstance(row.get("step"), numbers.Integral):
                raise ValueError("it is not a step's metrics")
        rows.append(row)
    if (folder / REPORT).exists():  # The evaluations before the first step and after the last.
        report = read_json(folder / REPORT)
        before = [] if report["old_tau"] is None else [{"step": 0, "tau": report["old_tau"]}]
        rows = [*before, *rows, {"step": report["steps"], "tau": report["tau"]}]
    return rows


def _layout(parents: list[int], widths: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each node's centre, in characters across and rows down. A first child shares its parent's row."""
    depths, rows, leaves = np.zeros(len(parents), int), np.zeros(len(parents)), 0
    pending = [0]
    while pending:
        node = pending.pop()
        children = [child for child in range(node + 1, len(parents)) if parents[child] == node]
        depths[children], rows[node], leaves = depths[node] + 1, leaves, leaves + (not children)
        pending += reversed(children)
    columns = np.array([max(np.array(widths)[depths == depth]) for depth in range(depths.max() + 1)])
    centres = columns.cumsum() - columns / 2
    return (centres - centres[0])[depths], rows


def _visible(text: str) -> str:
    """With its spaces and control characters shown, and cut to fit."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text).replace(" ", "\N{OPEN BOX}")
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _as_typed(text: Any) -> None:
    """Or a pair of dollar signs would be read as mathematics."""
    text.set(parse_math=False, usetex=False)


def _axes(ax: "Axes | None", figsize: tuple[float, float] = (5.5, 3)) -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: install dflash-jax[plots]") from error
    return pyplot.subplots(figsize=figsize, layout="constrained")[1]


def _finish(ax: "Axes") -> "Axes":
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[1]:
        for text in ax.legend(frameon=False).get_texts():
            _as_typed(text)
    return ax
