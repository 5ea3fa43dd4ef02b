"""One run from start to finish, going on from its last epoch if it was interrupted."""

import contextlib
import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._atomic import write_atomically
from ..data.transforms import Transform
from ..layers.kinds import version_of
from ..models import save
from ..models.files import FORMAT, MODEL, read_header, read_tensors, write_tensors
from .folder import claim, read_json, write_json
from .footprint import footprint
from .loop import Trainer
from .metrics import score
from .setup import Progress, Setup, no_progress
from .stored import note_trained_on
from .team import Team
from .variants import Variant

_CHECKPOINT, _RESULT = "checkpoint.safetensors", "result.json"


def run_settings(setup: Setup, variant: Variant, seed: int, team: Team) -> dict[str, Any]:
    own = {"model": variant.model, "attention": variant.attention, "seed": seed, "processes": team.size}
    own |= {"gate": version} if (version := version_of(variant.kind)) else {}
    return {"command": "train", **own, **setup.settings()}


def is_over(folder: Path) -> bool:
    """Not if the model is missing or cut short: the run is then trained again."""
    if not (folder / _RESULT).exists():
        return False
    with contextlib.suppress(ValueError, OSError):
        return read_header(folder / MODEL) is not None
    return read_json(folder / _RESULT).get("status") == "diverged"


def _stored_result(folder: Path, setup: Setup) -> dict[str, Any]:
    def is_whole(result: dict[str, Any]) -> bool:
        numbers = [result["parameters"], result["flops"], *(epoch["loss"] for epoch in result["history"])]
        if result["status"] == "diverged":
            return all(map(math.isfinite, [*numbers, result["epoch"]]))
        if len(setup.data.test):
            numbers += [result["top1"], result["top5"] or 0, result["balanced_accuracy"], result["images"]]
            numbers += [epoch["top1"] for epoch in result["history"]]
        predictions, classes = result["predictions"], range(len(setup.data.classes))
        is_complete = len(predictions) == len(setup.data.test) and len(result["history"]) == setup.recipe.epochs
        return is_complete and all(map(math.isfinite, numbers)) and all(label in classes for label in predictions)

    return read_json(folder / _RESULT, is_whole)


def train(
    setup: Setup, variant: Variant, seed: int, folder: Path, team: Team, progress: Progress = no_progress
) -> dict[str, Any]:
    """Train in `folder`, and return its result. The last epoch's model is kept, so nothing is chosen by a score."""
    with contextlib.ExitStack() as stack:
        team.from_leader(lambda: stack.enter_context(claim(folder, run_settings(setup, variant, seed, team))))
        result = team.from_leader(lambda: _stored_result(folder, setup) if is_over(folder) else None)
        if result is None:
            result = _train(setup, variant, seed, folder, team, progress)
            team.from_leader(lambda: write_json(folder / _RESULT, result, indent=None))
        team.from_leader(lambda: (folder / _CHECKPOINT).unlink(missing_ok=True))
        return result


def _train(setup: Setup, variant: Variant, seed: int, folder: Path, team: Team, progress: Progress) -> dict[str, Any]:
    data, epochs, preprocessing = setup.data, setup.recipe.epochs, setup.for_model(variant.model)
    torch.manual_seed(seed)
    model = setup.build(variant)
    result = {"seed": seed, **footprint(model, preprocessing.shape)._asdict()}
    trainer = Trainer(model, setup, Transform(preprocessing, team.device), seed, team)

    history: list[dict[str, Any]] = []
    checkpoint = folder / _CHECKPOINT
    if saved := team.from_leader(lambda: read_tensors(checkpoint) if checkpoint.exists() else None):
        try:
            trainer.restore(saved[0])
            history = list(saved[1]["history"])
        except (KeyError, TypeError, RuntimeError):
            raise ValueError(f"{checkpoint} is damaged: remove it, to train from the start") from None
    advance = progress(f"{variant.attention}, seed {seed}", (epochs - len(history)) * trainer.steps)

    def keep() -> None:
        write_tensors(checkpoint, trainer.state(), {"history": history})
        _write_metrics(folder, history)

    top, is_scored = None, bool(len(data.test))
    for number in range(len(history), epochs):
        measured = trainer.epoch(number, advance)
        is_last = number == epochs - 1
        if is_last and setup.recipe.refresh:
            trainer.refresh_statistics()
        top = trainer.rank(data.watched if is_scored else data.train[:2], is_final=is_last)  # shows NaN weights
        # Guessing has a loss of log(classes). A run that ends far above that has blown up, if not yet to infinity.
        limit = 10 * math.log(len(data.classes)) if is_last else math.inf
        if not measured["loss"] < limit or (top < 0).any():
            advance(epochs * trainer.steps)
            return {**result, "status": "diverged", "epoch": number + 1, "history": history}
        status = f"epoch {number + 1}/{epochs}  loss {measured['loss']:.3f}"
        if is_scored:
            scores = score(top, data.labels[data.watched], data.classes)
            measured |= {"top1": scores["top1"], "top5": scores["top5"]}
            status += f"  top-1 {scores['top1']:.1%}"
        history.append({"epoch": number + 1, **measured})
        team.from_leader(keep)
        advance(0, status)

    result |= {"status": "finished", "predictions": []}
    if is_scored:
        if top is None or not torch.equal(data.watched, data.test):
            top = trainer.rank(data.test, is_final=True)
        result |= {**score(top, data.labels[data.test], data.classes), "predictions": top[:, 0].tolist()}

    def finish() -> None:
        _write_metrics(folder, history)
        digests, weights = data.digests[data.train.numpy()], setup.origin.weights
        note_trained_on(folder, digests if not weights or weights.known is None else np.append(digests, weights.known))
        save(model, folder / MODEL, extra={"classes": data.classes, "preprocessing": dataclasses.asdict(preprocessing)})

    team.from_leader(finish)
    return {**result, "step_ms": statistics.median(epoch["step_ms"] for epoch in history), "history": history}


def _write_metrics(folder: Path, history: list[dict[str, Any]]) -> None:
    lines = (json.dumps({"format": FORMAT, **epoch}) + "\n" for epoch in history)
    write_atomically(folder / "metrics.jsonl", "".join(lines).encode())
