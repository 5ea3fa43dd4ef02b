"""Running suites of contests, and the tables of their results."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from .._machine import describe_machine, keep_freed_pages
from .._timing import race
from .timing import Conditions, Contest, copy_bandwidth

Row = dict[str, Any]
Suite = Callable[[Conditions], Iterable[Contest | Row]]  # a suite may time a row itself

_UNDER_ONE_ALLOCATOR = ("launches", "accuracy")  # one allocates no maps, and the other runs whole commands


def run_suites(
    suites: dict[str, Suite],
    conditions: Conditions,
    allocators: Iterable[str],
    on_row: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """`allocators` is `"default"`, `"kept"` or both. `on_row` gets the results so far."""
    bandwidth = copy_bandwidth(conditions)
    results: dict[str, Any] = {
        "machine": describe_machine(conditions.device),
        "dtype": str(conditions.dtype),
        "rows": [],
    }
    results["copy_gb_per_s"] = round(bandwidth / 1e9, 1)
    for allocator in sorted(set(allocators)):  # there is no way back to the default
        if allocator == "kept" and not keep_freed_pages():
            continue
        for suite, contests in suites.items():
            if suite in _UNDER_ONE_ALLOCATOR and any(row["suite"] == suite for row in results["rows"]):
                continue
            for contest in contests(conditions):
                row = _raced(contest, conditions, bandwidth) if isinstance(contest, Contest) else contest
                results["rows"].append({"suite": suite, "allocator": allocator, **row})
                on_row(results)
    return results


def _raced(contest: Contest, conditions: Conditions, bandwidth: float) -> Row:
    row: Row = {"name": contest.name, "case": contest.case}
    row["times"] = race(contest.calls, conditions.device, conditions.seconds, contest.rounds, contest.clock)
    if contest.launches:
        row["launches"] = contest.launches
    if contest.traffic:
        row["floor_ms"] = round(1000 * contest.traffic / bandwidth, 4)
    if contest.memory:
        row["activation_bytes"] = contest.memory
    return row


def in_a_line(row: Row) -> str:
    times = [f"{who} {time['ms']:.4g} ms" for who, time in row.get("times", {}).items()]
    times += [f"{who} {outcome['seconds']} s" for who, outcome in row.get("outcomes", {}).items()]
    return f"{row['name']}, {row['case']}: {', '.join(times)}"


def _time(row: Row, who: str) -> str:
    t = row["times"][who]
    return f"{t['ms']:.4g} ±{50 * (t['high'] - t['low']) / t['ms']:.0f}%"


def _ratio(row: Row, who: str, over: str) -> float:
    return row["times"][who]["ms"] / row["times"][over]["ms"]


def _outcomes(first: dict[str, float], today: dict[str, float]) -> dict[str, str]:
    described = (f"{o['top1']:.1%} in {o['epochs']} epochs, {o['seconds']:.0f} s" for o in (first, today))
    sooner = f"{first['seconds'] / today['seconds']:.2f}×" if today["top1"] >= first["top1"] else "not reached"
    return dict(zip(("--defaults 1", "today", "sooner"), (*described, sooner), strict=True))


def _cells(row: Row) -> dict[str, str]:
    cells = {"name": row["name"], "case": row["case"]}
    if "outcomes" in row:
        return cells | _outcomes(**row["outcomes"])
    times = row["times"]
    if counts := row.get("launches"):
        cells |= {f"{who} launches": str(count) for who, count in counts.items()}
        cells["launches"] = f"{counts['excite'] / counts['eager']:.2f}"
        cells |= {f"{who} host ms": _time(row, who) for who in times}
        cells["host time"] = f"{_ratio(row, 'excite', 'eager'):.2f}"
    elif row["suite"] == "families":
        cells["plain ms"] = _time(row, "plain")
        cells |= {who: f"{_ratio(row, who, 'plain'):.2f}" for who in times if who != "plain"}
        memory = row.get("activation_bytes")
        return cells | ({"memory, cbam": f"{memory['cbam'] / memory['plain']:.2f}"} if memory else {})
    elif "plain" not in times:
        cells |= {f"{who} ms": _time(row, who) for who in times}
        cells |= {"floor ms": f"{row['floor_ms']:.3g}"} if "floor_ms" in row else {}
        cells |= {f"over {who}": f"{_ratio(row, who, 'excite'):.2f}×" for who in times if who != "excite"}
    else:  # a network: its cost over the one without attention
        cells["plain ms"] = _time(row, "plain")
        cells |= {who: f"{_ratio(row, who, 'plain'):.2f}" for who in times if who != "plain"}
        if memory := row.get("activation_bytes"):
            cells |= {"floor": f"{row['floor_ms'] / times['plain']['ms']:.2f}"} if "floor_ms" in row else {}
            cells["over excite plain"] = f"{_ratio(row, 'excite', 'excite plain'):.2f}"
            cells |= {f"memory, {who}": f"{memory[who] / memory['plain']:.2f}" for who in ("eager", "excite")}
        else:
            cost = _ratio(row, "eager", "plain") - 1
            cells["floor"] = f"{1 + row['floor_ms'] / times['plain']['ms']:.2f}"
            cells["won back"] = f"{(cost + 1 - _ratio(row, 'excite', 'plain')) / cost:.0%}" if cost > 0 else ""
    if "compiled" in times:
        cells["first call s"] = f"{times['compiled']['first_call_s']:.1f} / {times['excite']['first_call_s']:.1f}"
    return cells


def _summary(name: str, rows: list[Row]) -> dict[str, str]:
    cells = {"name": name}
    for who in rows[0]["times"]:
        if who != "excite":
            ratios = [_ratio(row, who, "excite") for row in rows]
            cells |= {
                f"over {who}": f"{statistics.geometric_mean(ratios):.2f}×",
                f"worst over {who}": f"{min(ratios):.2f}×",
            }
    return cells


def _over_plain(case: str, rows: list[Row]) -> dict[str, str]:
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
        title = f"**{suite}**" if suite in _UNDER_ONE_ALLOCATOR else title
        if suite == "families":
            by_case = _grouped(rows, "case")
            parts += [] if summaries_only else [title, _table([_cells(row) for row in rows])]
            parts += [f"{title}: geometric means (worst)", _table([_over_plain(*item) for item in by_case.items()])]
            continue
        by_name = _grouped(rows, "name")
        has_summary = suite not in _UNDER_ONE_ALLOCATOR and "plain" not in rows[0]["times"] and len(by_name) < len(rows)
        if not (summaries_only and has_summary):
            parts += [title, _table([_cells(row) for row in rows])]
        if has_summary:
            parts += [f"{title}: geometric means", _table([_summary(*item) for item in by_name.items()])]
    return "\n\n".join(parts)


def _table(rows: list[dict[str, str]]) -> str:
    widths = {key: max(len(key), *(len(row.get(key, "")) for row in rows)) for row in rows for key in row}
    lines = [{key: key for key in widths}, {key: "-" * width for key, width in widths.items()}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(key, "").ljust(w) for key, w in widths.items()) + " |" for line in lines
    )
