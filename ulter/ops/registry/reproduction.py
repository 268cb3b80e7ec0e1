"""Rebuild a registered version from its recorded data and settings, and compare the scores."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulter.arrays import Array
from ulter.config import parse_settings
from ulter.errors import DataError
from ulter.features import CONTEXT
from ulter.logs.log import ClickLog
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
EARLIER_MEMORY = (
    "The context form was trained by an earlier release of ulter, which built its memory in another way, "
    "so it cannot be rebuilt. It still scores as it did."
)


@dataclass(frozen=True)
class Reproduction:
    """How close a rebuilt version came to the registered one.

    Attributes:
        rows: how many results were scored.
        forms: the forms that were compared.
        note: why a form could not be compared, if one could not.
    """

    version: int
    data_version: str
    rows: int
    largest_difference: float
    reproduced: bool
    forms: list[str]
    note: str | None


def reproduce(workspace: Workspace, number: int) -> Reproduction:
    """Train a version again as its run did, and compare the two models' scores on the holdout."""
    registry = Registry(workspace)
    version = registry.version(number)
    original = registry.ranker(version, "reproduced")
    recipe = registry.stored(version, "recipe")
    why_changed = version.tags.get("data_changed")
    if why_changed:
        raise DataError(
            f"Version {number} can no longer be reproduced exactly, as its data have changed: {why_changed}."
        )
    forms, note = _comparable_forms(original, recipe.get("carried", ()))
    if not forms:
        raise DataError(f"Version {number} has no form that can be rebuilt. {EARLIER_MEMORY}")

    # Earlier releases had no `sample_rows`, and trained on every row.
    settings = parse_settings({"sample_rows": 0} | recipe["settings"], f"version {number}")
    settings = settings.overridden(gate={"holdout_days": recipe.get("holdout_days")})
    # Their solver stopped at another point within its duality gap, which can tip the choice between close settings.
    had_another_solver = "sample_rows" not in recipe["settings"] and original.learner in SOLVED
    if had_another_solver:
        chosen = {name: original.parameters.get(name) for name in ("C", "clip")}
        settings = settings.overridden(train={"learner": original.learner, **chosen})
    settings = settings.model_copy(update={"compute": workspace.settings.compute})
    start = _warm_start(registry, recipe.get("warm_start"))
    # The champions of that day tell which impressions they ordered.
    former_champions = partial(registry.rankers, recipe.get("champions", ()))
    with workspace.lock("run"):
        snapshot = versioning.recall(workspace, version.tags["data_version"])
        log, _ = ingest(workspace, settings, snapshot, recipe["suites"])
        earlier_runs = EarlierRuns(start, former=former_champions)
        study = Study(
            log, settings, earlier_runs, has_control_group=recipe.get("has_control_group", False)
        )
        again = _rebuilt(study, registry, recipe.get("renewed_from"))
        compared = study.recent.sample(MOST_COMPARED).by_logged_order()
        recorded = _scores(original, forms, compared)
        rebuilt = _scores(again, forms, compared)

    difference = float(np.abs(recorded - rebuilt).max())
    start_is_lost = bool(recipe.get("warm_start")) and start is None and original.learner in SOLVED
    tolerance = COLD_TOLERANCE if start_is_lost or had_another_solver else TOLERANCE
    return Reproduction(
        version=number,
        data_version=snapshot.version,
        rows=len(compared.items.candidate),
        largest_difference=difference,
        reproduced=bool(difference <= tolerance * recorded.std()),
        forms=forms,
        note=note,
    )


def _rebuilt(study: Study, registry: Registry, renewed_from: int | None) -> Ranker:
    """A renewal was not trained: it is the champion of that day, after taking in the log."""
    if renewed_from:
        champion = registry.ranker(registry.version(renewed_from))
        return champion.renewed(study.past.joined(study.recent))
    study.calibrate()
    study.train()
    assert study.model.ranker  # its recipe is that of one of ulter's own learners
    return study.model.ranker


def _comparable_forms(original: Ranker, carried: Collection[str]) -> tuple[list[str], str | None]:
    """The forms that training again can match, and a note if the context form is left out.

    A `carried` form was taken over from the champion, so this version's run did not train it.
    """
    forms = [name for name in original.with_every_form_allowed().forms if name not in carried]
    if CONTEXT in forms and original.context and original.context.state is None:
        forms.remove(CONTEXT)
        return forms, f"Only the features-only form was compared. {EARLIER_MEMORY}"
    return forms, None


def _scores(ranker: Ranker, forms: list[str], log: ClickLog) -> Array:
    """The scores that each of these forms gives the log's items, end to end."""
    by_name = ranker.with_every_form_allowed().forms
    return np.concatenate([by_name[name].score_items(log) for name in forms])


def _warm_start(registry: Registry, recorded: dict[str, object] | int | None) -> Ranker | None:
    """The model that the solver began from. A recipe holds it, or the number of a version that may be gone."""
    if isinstance(recorded, dict):
        return Ranker.from_dict(recorded)
    rankers = registry.rankers([recorded]) if recorded else []
    return rankers[0] if rankers else None
