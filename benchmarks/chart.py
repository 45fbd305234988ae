"""Draws a comparison as SVG: a panel of bars for each metric."""

import math
from html import escape

from benchmarks.results import Metric, Results, Row, rounded

_COLUMNS = 2

# These sizes are in pixels.
_MARGIN = 20
_HEADER_HEIGHT = 78
_PANEL_WIDTH = 440
_PANEL_PADDING = 40  # a panel's height without its rows
_ROW_HEIGHT = 19
_NAME_WIDTH = 165
_LONGEST_BAR = 205
_NUMBER_WIDTH = 40

_STYLE = """
text { font: 12px system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif;
  fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 } .head { font-size: 13px; font-weight: 600 }
.note { fill: #656d76; font-weight: 400 } .name { text-anchor: end }
.page { fill: #fff } .ours { fill: #1a6fdb } .peer { fill: #b1b9c3 }
.range { stroke: #1f2328 } .limit { stroke: #c2410c; stroke-dasharray: 3 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 } .page { fill: #0d1117 } .ours { fill: #4493f8 }
  .peer { fill: #59636e } .range { stroke: #e6edf3 } .limit { stroke: #fb923c }
}
"""


def chart(results: Results) -> str:
    panels = results.rows_by_metric()
    panel_height = _ROW_HEIGHT * len(results.servers) + _PANEL_PADDING
    width = _COLUMNS * _PANEL_WIDTH + _MARGIN
    height = _HEADER_HEIGHT + panel_height * math.ceil(len(panels) / _COLUMNS)
    title = escape(f"{results.model} on {results.machine}")
    legend = "Bars are medians, and lines span the rounds. Dashes mark the machine's limit."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img"><title>{title}</title><style>{_STYLE}</style>',
        f'<rect class="page" width="{width}" height="{height}"/>',
        f'<text class="title" x="{_MARGIN}" y="28">{title}</text>',
        f'<text class="note" x="{_MARGIN}" y="48">{legend}</text>',
    ]
    for index, (metric, rows) in enumerate(panels.items()):
        x = _MARGIN + _PANEL_WIDTH * (index % _COLUMNS)
        y = _HEADER_HEIGHT + panel_height * (index // _COLUMNS)
        panel = _panel(metric, rows, results.limits.get(metric.key))
        parts += [f'<g transform="translate({x} {y})">', *panel, "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(metric: Metric, rows: list[Row], limit: float | None) -> list[str]:
    """Returns the SVG elements of one metric: a heading, a bar for each server, and the limit."""
    largest_value = max(limit or 0, *(max(row.values) for row in rows))

    def x_of(value: float) -> float:
        return round(_NAME_WIDTH + _LONGEST_BAR * value / (largest_value or 1), 1)

    note = f"{metric.unit}, {'more' if metric.more_is_better else 'less'} is better"
    heading = f'{escape(metric.title)}<tspan class="note" dx="8">{note}</tspan>'
    parts = [f'<text class="head">{heading}</text>']
    for index, row in enumerate(rows):
        top = 10 + _ROW_HEIGHT * index
        baseline = top + 11
        bar_width = max(1, x_of(row.median) - _NAME_WIDTH)
        range_start = x_of(min(row.values))
        range_end = x_of(max(row.values))
        number_start = range_end
        if limit and range_end <= x_of(limit) < range_end + _NUMBER_WIDTH:
            number_start = x_of(limit)  # Otherwise the dashes would cross the number.
        parts += [
            f'<text class="name" x="{_NAME_WIDTH - 8}" y="{baseline}">{escape(row.name)}</text>',
            f'<rect class="{"peer" if row.is_peer else "ours"}" x="{_NAME_WIDTH}" y="{top}" '
            f'width="{bar_width:.1f}" height="14" rx="2"/>',
            f'<path class="range" d="M{range_start} {top + 7}H{range_end}"/>',
            f'<text x="{number_start + 6:.1f}" y="{baseline}">{rounded(row.median)}</text>',
        ]
    if limit:
        parts.append(f'<path class="limit" d="M{x_of(limit)} 7v{_ROW_HEIGHT * len(rows) + 2}"/>')
    return parts
