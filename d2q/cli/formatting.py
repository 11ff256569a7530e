"""Plain-text tables, and the reports of `d2q check`."""

from collections import defaultdict
from typing import Any

_MAX_LISTED_DIAGNOSTICS = 10  # per kind; the JSON report has all of them
_COUNT_TITLES = {
    "scenes": "scenes",
    "background_scenes": "  without objects",
    "scenes_with_region": "  partly labeled",
    "objects": "objects",
    "difficult": "  difficult",
    "upright": "  axis-aligned",
    "tiles": "tiles",
}
_DISTRIBUTION_TITLES = {
    "image_width": "image width, px",
    "image_height": "image height, px",
    "gsd": "GSD, m/px",
    "object_length": "object length, px",
    "objects_per_tile": "objects per tile",
}


def format_dataset_report(report: dict[str, Any]) -> str:
    splits, tiling = report["splits"].values(), report["tiling"]
    header = [name + " (no labels)" * (not split["labelled"]) for name, split in report["splits"].items()]
    rows = [["", *header]]
    for key, title in _COUNT_TITLES.items():
        if key in ("scenes", "objects") or any(split[key] for split in splits):
            rows.append([title, *(f"{split[key]:,}" for split in splits)])
    rows += [[""], ["min / median / max"]]
    for key, title in _DISTRIBUTION_TITLES.items():
        if any(split[key] for split in splits):
            cells = [" / ".join(map(_format_number, (split[key] or {}).values())) for split in splits]
            rows.append([title, *cells])
    rows += [[""]] * bool(report["classes"])
    rows += [[name, *(f"{split['classes'][name]:,}" for split in splits)] for name in report["classes"]]
    lines = [
        f"Labels: {', '.join(report['formats']) or 'none'}. Classes: {len(report['classes'])}. "
        f"Protocol: {report['protocol']}.",
        *([f"Headings: {', '.join(report['heading_classes'])}."] if report["heading_classes"] else []),
        *([_format_tiling(tiling)] if tiling else []),
        "",
        *(format_table(rows) if splits else []),
        "",
        *(_format_diagnostics(report["problems"]) or ["No problems found."]),
    ]
    if report["contact_sheet"]:
        lines.append(f"Contact sheet: {report['contact_sheet']}")
    return "\n".join(lines)


def format_submission_report(report: dict[str, Any]) -> str:
    lines = [
        f"Task {report['task']} of {report['version']}: results on {report['scenes']:,} scenes; "
        f"the test split has {report['test_scenes']:,}.",
        "",
        *format_table([[name, f"{count:,}"] for name, count in report["detections"].items()]),
        "",
        *(_format_diagnostics(report["problems"]) or ["Nothing found that the server would reject."]),
    ]
    return "\n".join(lines)


def _format_tiling(tiling: dict[str, Any]) -> str:
    scales = " ".join(f"{scale:g}" for scale in tiling["scales"])
    return f"Requested tiles: {tiling['size']} px, overlap {tiling['overlap']}, scale {scales}."


def _format_number(number: float) -> str:
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def format_table(rows: list[list[str]]) -> list[str]:
    """Return aligned lines: the first column to the left, the others to the right. Rows may be short."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return [
        (name.ljust(widths[0]) + "".join(map(str.rjust, cells, [width + 3 for width in widths[1:]]))).rstrip()
        for name, *cells in rows
    ]


def _format_diagnostics(diagnostics: list[dict[str, Any]]) -> list[str]:
    groups = defaultdict(list)
    for diagnostic in diagnostics:
        groups[diagnostic["what"]].append(diagnostic)
    lines = []
    for description, group in groups.items():
        lines.append(
            f"{description[0].upper()}{description[1:]}: {sum(diagnostic['count'] for diagnostic in group):,}"
        )
        lines += [
            f"  {diagnostic['where']}" + f" ({diagnostic['count']:,})" * (diagnostic["count"] > 1)
            for diagnostic in group[:_MAX_LISTED_DIAGNOSTICS]
        ]
        if len(group) > _MAX_LISTED_DIAGNOSTICS:
            lines.append(f"  and {len(group) - _MAX_LISTED_DIAGNOSTICS:,} more, which --json lists")
    return lines
