"""The results of benchmarks, as lines and Markdown tables."""

import statistics
from collections import defaultdict
from typing import Any

from .suites import UNDER_ONE_ALLOCATOR, Row

Cells = dict[str, str]  # of one line of a table, by heading


def in_a_line(row: Row) -> str:
    times = [f"{who} {time['ms']:.4g} ms" for who, time in row.get("times", {}).items()]
    times += [f"{who} {outcome['seconds']} s" for who, outcome in row.get("outcomes", {}).items()]
    return f"{row['name']}, {row['case']}: {', '.join(times)}"


def _time(row: Row, who: str) -> str:
    t = row["times"][who]
    return f"{t['ms']:.4g} ±{50 * (t['high'] - t['low']) / t['ms']:.0f}%"


def _ratio(row: Row, who: str, over: str) -> float:
    return row["times"][who]["ms"] / row["times"][over]["ms"]


def _outcomes(first: dict[str, float], today: dict[str, float]) -> Cells:
    described = (f"{o['top1']:.1%} in {o['epochs']} epochs, {o['seconds']:.0f} s" for o in (first, today))
    sooner = f"{first['seconds'] / today['seconds']:.2f}×" if today["top1"] >= first["top1"] else "not reached"
    return dict(zip(("--defaults 1", "today", "sooner"), (*described, sooner), strict=True))


def _launch_cells(row: Row) -> Cells:
    counts = row["launches"]
    cells = {f"{who} launches": str(count) for who, count in counts.items()}
    cells["launches"] = f"{counts['excite'] / counts['eager']:.2f}"
    cells |= {f"{who} host ms": _time(row, who) for who in row["times"]}
    return cells | {"host time": f"{_ratio(row, 'excite', 'eager'):.2f}"}


def _layer_cells(row: Row) -> Cells:
    cells = {f"{who} ms": _time(row, who) for who in row["times"]}
    cells |= {"floor ms": f"{row['floor_ms']:.3g}"} if "floor_ms" in row else {}
    return cells | {f"over {who}": f"{_ratio(row, who, 'excite'):.2f}×" for who in row["times"] if who != "excite"}


def _network_cells(row: Row) -> Cells:
    """Its costs, over those of the network without attention."""
    times, memory = row["times"], row.get("activation_bytes", {})
    cells = {"plain ms": _time(row, "plain")}
    cells |= {who: f"{_ratio(row, who, 'plain'):.2f}" for who in times if who != "plain"}
    if "floor_ms" in row:  # of a whole step where its memory is known, and otherwise of the gates alone
        floor = row["floor_ms"] / times["plain"]["ms"]
        cells["floor"] = f"{floor if memory else 1 + floor:.2f}"
    if "excite plain" in times:
        cells["over excite plain"] = f"{_ratio(row, 'excite', 'excite plain'):.2f}"
    elif "eager" in times:
        cost = _ratio(row, "eager", "plain") - 1
        cells["won back"] = f"{(cost + 1 - _ratio(row, 'excite', 'plain')) / cost:.0%}" if cost > 0 else ""
    gated = [who for who in memory if not who.endswith("plain")]
    return cells | {f"memory, {who}": f"{memory[who] / memory['plain']:.2f}" for who in gated}


def _cells(row: Row) -> Cells:
    cells = {"name": row["name"], "case": row["case"]}
    if "outcomes" in row:
        return cells | _outcomes(**row["outcomes"])
    times = row["times"]
    cells |= _launch_cells(row) if "launches" in row else _network_cells(row) if "plain" in times else _layer_cells(row)
    if "compiled" in times:
        cells["first call s"] = f"{times['compiled']['first_call_s']:.1f} / {times['excite']['first_call_s']:.1f}"
    return cells


def _summary(name: str, rows: list[Row]) -> Cells:
    cells = {"name": name}
    for who in rows[0]["times"]:
        if who != "excite":
            ratios = [_ratio(row, who, "excite") for row in rows]
            cells |= {
                f"over {who}": f"{statistics.geometric_mean(ratios):.2f}×",
                f"worst over {who}": f"{min(ratios):.2f}×",
            }
    return cells


def _over_plain(case: str, rows: list[Row]) -> Cells:
    cells = {"case": case}
    for who in dict.fromkeys(who for row in rows for who in row["times"] if who != "plain"):
        ratios = [_ratio(row, who, "plain") for row in rows if who in row["times"]]
        cells[who] = f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})"
    return cells


def _grouped(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {row[key]: [other for other in rows if other[key] == row[key]] for row in rows}


def markdown(results: dict[str, Any], summaries_only: bool = False) -> str:
    """Medians, with half the distance between the quartiles. A summary is the geometric mean of a layer's rows."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in results["rows"]:
        groups[row["suite"], row["allocator"]].append(row)
    parts = []
    for (suite, allocator), rows in groups.items():
        title = f"**{suite}**, {'freed pages kept' if allocator == 'kept' else 'default allocator'}"
        title = f"**{suite}**" if suite in UNDER_ONE_ALLOCATOR else title
        if suite == "families":
            by_case = _grouped(rows, "case")
            parts += [] if summaries_only else [title, _table([_cells(row) for row in rows])]
            parts += [f"{title}: geometric means (worst)", _table([_over_plain(*item) for item in by_case.items()])]
            continue
        by_name = _grouped(rows, "name")
        has_summary = suite not in UNDER_ONE_ALLOCATOR and "plain" not in rows[0]["times"] and len(by_name) < len(rows)
        if not (summaries_only and has_summary):
            parts += [title, _table([_cells(row) for row in rows])]
        if has_summary:
            parts += [f"{title}: geometric means", _table([_summary(*item) for item in by_name.items()])]
    return "\n\n".join(parts)


def _table(rows: list[Cells]) -> str:
    widths = {key: max(len(key), *(len(row.get(key, "")) for row in rows)) for row in rows for key in row}
    lines = [{key: key for key in widths}, {key: "-" * width for key, width in widths.items()}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(key, "").ljust(w) for key, w in widths.items()) + " |" for line in lines
    )
