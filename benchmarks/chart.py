"""Draws a comparison as SVG: a panel of bars for each measure."""

from html import escape

from benchmarks.results import Metric, Results, Row, rounded

_PANEL, _LABEL, _BARS = 440, 165, 205  # widths
_MARGIN, _ROW, _HEADER = 20, 19, 78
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
    measured = list(results.measured())
    panel_height = _ROW * len(results.servers) + 40
    width, height = 2 * _PANEL + _MARGIN, _HEADER + panel_height * -(-len(measured) // 2)
    title = escape(f"{results.model} on {results.machine}")
    legend = "Bars are medians, and lines span the rounds. Dashes mark the machine's limit."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img"><title>{title}</title><style>{_STYLE}</style>',
        f'<rect class="page" width="{width}" height="{height}"/>',
        f'<text class="title" x="{_MARGIN}" y="28">{title}</text>',
        f'<text class="note" x="{_MARGIN}" y="48">{legend}</text>',
    ]
    for index, (measure, rows) in enumerate(measured):
        x, y = _MARGIN + _PANEL * (index % 2), _HEADER + panel_height * (index // 2)
        panel = _panel(measure, rows, results.limits.get(measure.key))
        parts += [f'<g transform="translate({x} {y})">', *panel, "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(measure: Metric, rows: list[Row], limit: float | None) -> list[str]:
    longest = max(limit or 0, *(max(row.values) for row in rows))

    def x(value: float) -> float:
        return round(_LABEL + _BARS * value / (longest or 1), 1)

    note = f"{measure.unit}, {'more' if measure.more_is_better else 'less'} is better"
    head = f'{escape(measure.title)}<tspan class="note" dx="8">{note}</tspan>'
    parts = [f'<text class="head">{head}</text>']
    for index, row in enumerate(rows):
        top, end = 10 + _ROW * index, x(max(row.values))
        if limit and end <= x(limit) < end + 40:  # the number goes past the dashes
            end = x(limit)
        parts += [
            f'<text class="name" x="{_LABEL - 8}" y="{top + 11}">{escape(row.name)}</text>',
            f'<rect class="{"peer" if row.is_peer else "ours"}" x="{_LABEL}" y="{top}" '
            f'width="{max(1, x(row.median) - _LABEL):.1f}" height="14" rx="2"/>',
            f'<path class="range" d="M{x(min(row.values))} {top + 7}H{x(max(row.values))}"/>',
            f'<text x="{end + 6:.1f}" y="{top + 11}">{rounded(row.median)}</text>',
        ]
    if limit:
        parts.append(f'<path class="limit" d="M{x(limit)} 7v{_ROW * len(rows) + 2}"/>')
    return parts
