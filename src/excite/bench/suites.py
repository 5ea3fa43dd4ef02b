"""Running suites of contests."""

import gc
from collections.abc import Callable, Iterable
from typing import Any

from .._machine import describe_machine, keep_freed_pages
from .._timing import race
from .timing import Conditions, Contest, copy_bandwidth

Row = dict[str, Any]
Suite = Callable[[Conditions], Iterable[Contest | Row]]  # a suite may time a row itself

UNDER_ONE_ALLOCATOR = ("launches", "accuracy")  # one allocates no maps, and the other runs whole commands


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
            if suite in UNDER_ONE_ALLOCATOR and any(row["suite"] == suite for row in results["rows"]):
                continue
            for contest in contests(conditions):
                row = _raced(contest, conditions, bandwidth) if isinstance(contest, Contest) else contest
                results["rows"].append({"suite": suite, "allocator": allocator, **row})
                on_row(results)
    return results


def _raced(contest: Contest, conditions: Conditions, bandwidth: float) -> Row:
    row: Row = {"name": contest.name, "case": contest.case}
    gc.collect()  # of the last contest's models
    row["times"] = race(contest.calls, conditions.device, conditions.seconds, contest.rounds, contest.clock)
    if contest.launches:
        row["launches"] = contest.launches
    if contest.traffic:
        row["floor_ms"] = round(1000 * contest.traffic / bandwidth, 4)
    if contest.memory:
        row["activation_bytes"] = contest.memory
    return row
