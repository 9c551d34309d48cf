"""Draw a bar chart of benchmark records."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from engine_builder.core.writing import atomic_output
from engine_builder.diagnostics.records import Record

_PANEL_TITLES = {"images_per_second": "Images a second, end to end", "steps_per_second": "Denoising steps a second"}
_GROUP_WIDTH = 0.8
"""The width of one group of bars, where groups are 1 apart."""


def draw_chart(records: Sequence[Record], path: Path) -> None:
    """Write a PNG with a panel for each rate, a group of bars for each size and batch, and a bar for each variant."""
    variants = list(dict.fromkeys(record.variant for record in records))
    cases = list(dict.fromkeys((record.size, record.batch) for record in records if record.size))
    figure = Figure(figsize=(max(7, 2 + 1.3 * len(cases)), 7), layout="constrained")
    bar_width = _GROUP_WIDTH / len(variants)
    for axes, (metric, title) in zip(figure.subplots(2), _PANEL_TITLES.items(), strict=True):
        for index, variant in enumerate(variants):
            series = [record for record in records if record.variant == variant and record.metric == metric]
            group_starts = [cases.index((record.size, record.batch)) - _GROUP_WIDTH / 2 for record in series]
            positions = [start + bar_width * (index + 0.5) for start in group_starts]
            bars = axes.bar(positions, [record.value for record in series], bar_width, label=variant)
            axes.bar_label(bars, fmt="%.3g", fontsize=8)
        axes.set_xticks(range(len(cases)), [f"{size} px\nbatch {batch}" for size, batch in cases])
        axes.set_title(title)
        axes.margins(y=0.12)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(variants))
    figure.suptitle(f"{records[0].model} on {records[0].hardware}, {records[0].runtime} runtime", parse_math=False)
    with atomic_output(path) as draft:
        figure.savefig(draft, format="png")
