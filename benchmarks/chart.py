"""Draws docs/speed.svg from the tables in docs/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# For each panel: its title, its row, and the column that holds Flax with its default settings.
PANELS = [
    ("Transformer step, H100", "H100, the same from `nn.MultiHeadAttention`", "Flax"),
    ("Attention with dropout, H100", "H100, B16 H12 T1024 D64, causal", "Flax shared"),
    ("Dropout, H100, bfloat16", "H100, (16, 4096, 4096), bfloat16, forward", "Flax"),
    ("Dropout, CPU, float32", "CPU, 1 to 8 million, float32, forward", "Flax"),
]
# These columns apply no dropout, so they are lower bounds and not competing implementations.
LOWER_BOUND_COLUMNS = {"multiply", "no dropout", "cuDNN, no dropout"}
NON_BASELINE_COLUMNS = LOWER_BOUND_COLUMNS | {"attention_fn"}


def read_ratios() -> dict[str, dict[str, float]]:
    """Returns each row's times divided by jaxdrop's, by column."""
    rows = {}
    for block in (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8").split("\n\n"):
        if block.startswith("| Where"):
            header, _, *lines = (
                [cell.strip() for cell in line.split("|")] for line in block.splitlines()
            )
            for line in lines:
                cells = zip(header, line, strict=True)
                rows[line[1]] = {
                    name: float(cell)
                    for name, cell in cells
                    if "jaxdrop" not in name and cell.replace(".", "").isdigit()
                }
    return rows


def select_bars(ratios: dict[str, float], flax_column: str) -> dict[str, float]:
    """Returns the times of jaxdrop, default Flax, the fastest baseline and any lower bound."""
    fastest = min(sorted(ratios.keys() - NON_BASELINE_COLUMNS), key=ratios.__getitem__)
    other_times = {
        name: time
        for name, time in ratios.items()
        if name in {fastest, *LOWER_BOUND_COLUMNS} - {flax_column}
    }
    return {"jaxdrop": 1.0, "Flax": ratios[flax_column]} | other_times


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxdrop"})
    figure, axes = plt.subplots(
        2, 2, figsize=(9, 4), layout="constrained", gridspec_kw={"wspace": 0.08, "hspace": 0.1}
    )
    rows = read_ratios()
    for ax, (title, row, flax_column) in zip(axes.flat, PANELS, strict=True):
        times = select_bars(rows[row], flax_column)
        names = sorted(times, key=times.__getitem__)
        colours = ["C0" if name == "jaxdrop" else "lightgray" for name in names]
        bars = ax.barh(names, [times[name] for name in names], color=colours)
        ax.bar_label(bars, fmt="%.3g", padding=3)
        ax.set(title=title, xticks=[], xmargin=0.12, ylim=(3.5, -0.5), frame_on=False)
        ax.tick_params(left=False)
    figure.supxlabel(
        "Time relative to jaxdrop, so shorter is faster. "
        "Each panel has Flax with its defaults, and the fastest peer that was run.",
        fontsize="medium",
    )
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
