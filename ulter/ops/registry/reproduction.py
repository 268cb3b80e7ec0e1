"""Rebuild a registered version from its recorded data and settings, and compare the scores."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ulter.config import parse_settings
from ulter.errors import DataError
from ulter.ops.data import versioning
from ulter.ops.data.ingest import ingest
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.training import SOLVED
from ulter.studies import EarlierRuns, Study

TOLERANCE = 1e-6  # of the spread of the scores
COLD_TOLERANCE = 0.2  # from another start, the solver stops at another point within its duality gap
MOST_COMPARED = 200_000


@dataclass(frozen=True)
class Reproduction:
    version: int
    data_version: str
    rows: int
    largest_difference: float
    reproduced: bool


def reproduce(workspace: Workspace, number: int) -> Reproduction:
    registry = Registry(workspace)
    version = registry.version(number)
    original, recipe = registry.ranker(version, "reproduced"), registry.stored(version, "recipe")
    if why := version.tags.get("data_changed"):
        raise DataError(
            f"Version {number} can no longer be reproduced exactly, as its data have changed: {why}."
        )
    settings = parse_settings(recipe["settings"], f"version {number}")
    gate = settings.gate.model_copy(
        update={"holdout_days": recipe.get("holdout_days", settings.gate.holdout_days)}
    )
    settings = settings.model_copy(update={"compute": workspace.settings.compute, "gate": gate})
    start = _warm_start(registry, recipe["warm_start"])
    start_is_lost = bool(recipe["warm_start"]) and start is None and original.learner in SOLVED
    with workspace.lock("run"):
        snapshot = versioning.recall(workspace, version.tags["data_version"])
        log, _ = ingest(workspace, settings, snapshot, recipe["suites"])
        # The champions of the day tell which impressions they ordered; the solver's start is one of them.
        study = Study(
            log,
            settings,
            EarlierRuns(start, former=partial(registry.rankers, recipe.get("champions", ()))),
        )
        study.calibrate()
        study.train()
        compared = study.recent.sample(MOST_COMPARED).by_logged_order()
        own = original.with_every_form_allowed().forms.items()
        pairs = [
            (form, study.model.forms[name])
            for name, form in own
            if name not in recipe.get("carried", ())
        ]
        then, now = (
            np.concatenate([pair[side].score_items(compared) for pair in pairs]) for side in (0, 1)
        )
    difference = float(np.abs(then - now).max())
    allowed = (COLD_TOLERANCE if start_is_lost else TOLERANCE) * then.std()
    return Reproduction(
        number,
        snapshot.version,
        len(compared.items.candidate),
        difference,
        bool(difference <= allowed),
    )


def _warm_start(registry: Registry, recorded: dict[str, Any] | int | None) -> Ranker | None:
    """A recipe holds the model that the solver began from, or the number of a version that may be gone."""
    if isinstance(recorded, dict):
        return Ranker.from_dict(recorded)
    return next(iter(registry.rankers([recorded] if recorded else [])), None)
