"""A comparison's table, in the same words on the terminal and in the report."""

from typing import Any


def percent(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:.2f}"


def _signed(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:+.2f}"


def _count(value: int) -> str:
    unit, scale = next((u, s) for u, s in (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1)) if value >= s or s == 1)
    return f"{value / scale:.4g}{unit}"


def columns(results: dict[str, Any]) -> dict[str, list[str]]:
    rows = results["variants"]
    table = {"variant": [row["name"] for row in rows], "top-1 %": [percent(row["top1"]) for row in rows]}
    if any(row["top5"] is not None for row in rows):
        table["top-5 %"] = [percent(row["top5"]) for row in rows]
    if not results["data"]["balanced"]:
        table["balanced %"] = [percent(row["balanced_accuracy"]) for row in rows]
    return table | {
        "difference": ["", *(_signed(row["difference"]) for row in rows[1:])],
        "95% interval": ["", *(" to ".join(map(_signed, row["interval"] or [None])) for row in rows[1:])],
        "test set ±": ["", *(percent(row["sampling_error"]) for row in rows[1:])],
        "parameters": [_count(row["parameters"]) for row in rows],
        "FLOPs": [_count(row["flops"]) for row in rows],
        "ms/step": [f"{row['step_ms']:.1f}" for row in rows],
        "ms/image": [f"{row['inference_ms']:.2f}" for row in rows],
        "verdict": [row["explanation"].partition(":")[0] for row in rows],
    }


def caveat(results: dict[str, Any]) -> str:
    data = results["data"]
    return (
        "Differences are in points of top-1. The intervals (Dunnett, paired by seed) hold together with 95% "
        f"confidence, and cover training noise only. On another {data['test']:,} test images, a difference could move "
        f"by “test set ±” and an accuracy by ±{percent(data['sampling_error'])}."
    )
