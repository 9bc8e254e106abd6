"""Results as Markdown tables and an SVG chart."""

import os
import re
from html import escape
from pathlib import Path


def format_duration(seconds):
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f} µs"
    if seconds < 0.01:
        return f"{seconds * 1e6:,.0f} µs"
    return f"{seconds * 1e3:,.1f} ms"


def format_measurement(measurements):
    text = f"{format_duration(measurements.time)} ±{measurements.spread / measurements.time:.0%}"
    if measurements.cpu_time:
        text += f", CPU {format_duration(measurements.cpu_time)}"
    if measurements.p99:
        text += f", {1 / measurements.time:,.0f} requests/s, p99 {measurements.p99 * 1e3:,.1f} ms"
    if measurements.memory:
        text += f", peak {measurements.memory / 1e6:,.0f} MB"
    return text


def format_goal_status(result):
    missed = ", ".join(result.list_missed_goals())
    goal = f"{result.case.goal:g}x" if result.case.goal else "no slower"
    return f"**missed: {missed}**" if missed else f"met: {goal}"


def format_result_lines(result):
    """Yield the terminal output for `result`: a heading, and a line for each target."""
    yield (
        f"{result.case.title} [{result.case.name}]:"
        f" {result.ratio:.2f}x, {format_goal_status(result)}"
    )
    for name, measurements in result.measurements.items():
        yield f"    {name:<34} {format_measurement(measurements)}"


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_summary(results):
    has_baseline = any(result.baseline for result in results)
    header = ["work", "rpool", "fastest peer", "its time", "ratio"]
    rows = [
        [
            result.case.title,
            format_measurement(result.rpool),
            result.best_name,
            format_measurement(result.best),
            f"{result.ratio:.2f}x",
            *(
                [format_duration(result.baseline.time) if result.baseline else ""]
                if has_baseline
                else []
            ),
        ]
        for result in results
    ]
    return _format_table(header + ["bare wire"] * has_baseline, rows)


def format_other_peers(results):
    def format_slower_peers(result):
        slower = (item for item in result.peers.items() if item[0] != result.best_name)
        return "; ".join(
            f"{name}: {format_duration(measurements.time)}" for name, measurements in slower
        )

    rows = [
        [result.case.title, format_slower_peers(result)]
        for result in results
        if len(result.peers) > 1
    ]
    return _format_table(["work", "other peers"], rows)


def describe_hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else os.uname().machine}"


def render_chart(results):
    """Render an SVG bar chart of rpool's speedup over the fastest peer."""
    left, width, row, top = 430, 330, 24, 44
    scale = width / max(2, *(result.ratio for result in results))
    height = top + row * len(results) + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 60}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">'
        "Requests a second, as a multiple of the fastest peer's</text>",
    ]
    for index, result in enumerate(results):
        y, bar, title = top + row * index, result.ratio * scale, escape(result.case.title)
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{title}</text>',
            f'<rect x="{left}" y="{y}" width="{bar:.1f}" height="17" fill="#4c8dc9"/>',
            f'<text x="{left + max(bar, scale) + 6:.1f}" y="{y + 13}">{result.ratio:.2f}x</text>',
        ]
    x, bottom = left + scale, height - 24
    parts += [
        f'<path d="M{x:.1f} {top - 4}V{bottom}" stroke="#1f2328" stroke-dasharray="4 3"/>',
        f'<text x="{x:.1f}" y="{bottom + 15}" text-anchor="middle">fastest peer</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def replace_section(document, name, text):
    """Replace the text between `<!-- name -->` and `<!-- /name -->` in `document`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    content = document.read_text()
    before, after = content[: content.index(start)], content[content.index(end) :]
    document.write_text(f"{before}{start}\n{text}\n{after}")
