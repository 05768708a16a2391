"""A bar chart of each contender's speed, with the best peer at 1."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import Record

COLUMNS = 2
OURS, PEERS = "#d9541e", "#9aa3ad"


def draw_chart(path: Path, results: Record) -> None:
    """One panel for each case. Contenders that failed or were wrong get no bar."""
    panels = [(case, [row for row in case["rows"] if row["status"] == "ok"]) for case in results["cases"]]
    panels = [(case, rows) for case, rows in panels if rows]
    lines = max(1, -(-len(panels) // COLUMNS))
    figure = Figure(figsize=(11, 0.5 + 2.1 * lines), layout="constrained")
    figure.suptitle(f"Speed relative to the best FP16 peer on {results['card']} (longer is faster)")
    for index, (case, rows) in enumerate(panels):
        axes = figure.add_subplot(lines, COLUMNS, index + 1)
        peers = [row for row in rows if "precision" not in row]
        baseline_ms = min(row["ms"] for row in peers or rows)
        bars = axes.barh(
            [row["contender"] for row in rows],
            [baseline_ms / row["ms"] for row in rows],
            color=[OURS if "precision" in row else PEERS for row in rows],
        )
        axes.bar_label(bars, [f"{row['ms']:.3f} ms" for row in rows], padding=3)
        if peers:
            axes.axvline(1, color="black", linewidth=0.6)
        axes.set_title(f"{case['model']}, batch {case['batch']}" + ("" if peers else " (no peer)"), loc="left")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
