"""What makes a comparison fair: impressions that neither ranker has seen, and features that serving will have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.errors import SettingsError
from ulter.evaluation.policy import Policy
from ulter.features.changes import lost_features
from ulter.features.leaks import find_leaks, refuse
from ulter.logs.log import ClickLog
from ulter.ranking.model.inputs import LoggedLists, LogReader
from ulter.ranking.model.scorer import Scorer
from ulter.sources.schema import DAY, normalise

PROBED_CANDIDATES = 50_000  # a model that reads a feature shows it on far fewer


def unseen_part(
    log: ClickLog, models: Mapping[str, Scorer | Policy | None], trained_until: Any
) -> tuple[ClickLog, str, list[str]]:
    """The impressions beyond what `models` learnt from, what may be claimed of them, and notes."""
    notes = []
    kind = "later impressions" if "time" in log else "held-out impressions"
    for role, model in models.items():
        if model is None:
            continue
        seen = model.seen
        until = model.trained_until or trained_until
        latest = (seen.time or 0) if seen else 0
        is_from_the_future = "time" in log and latest > log["time"].max() + DAY
        if role == "champion" and is_from_the_future:
            # Waiting would block the gate until that date. Whatever the champion saw can only favour it.
            notes.append("The champion's data are dated after this whole log, as by a wrong clock.")
            continue
        if not seen and until is None:
            kind = "impressions"
            notes.append(
                f"This holds only if the {role} was not fitted on these impressions. Give trained_until."
            )
            continue
        later = seen.beyond(log) if seen else _after(log, until)
        if not later.all():
            notes.append(
                f"{(~later).sum():,} impressions were left out, as the {role} was trained on data as recent."
            )
            log = log.select(later)
        if not log.impressions:
            break
    return log, kind, notes


def _after(log: ClickLog, until: Any) -> Array:
    if "time" not in log:
        raise SettingsError(f"trained_until needs a timestamp column, and {log.name} has none.")
    return log["time"] > as_moment(until)


def as_moment(until: Any) -> int:
    """A user's time in microseconds since 1970. A bare number is refused, as its unit is unknown."""
    try:
        if isinstance(until, int | float):
            raise TypeError
        time = pd.to_datetime(until, format="ISO8601", utc=True)
        return int(time.as_unit("us").to_datetime64().astype(np.int64))
    except (ValueError, TypeError, AttributeError):
        raise SettingsError(
            f"trained_until must be a time such as 2026-03-01T00:00Z, not {until!r}."
        ) from None


def ordered_part(log: ClickLog) -> tuple[ClickLog, list[str]]:
    """The impressions on which the logged order can be a rival."""
    ordered = log.order_is_logged
    if ordered.all():
        return log, []
    if log.whole.randomised.all():
        return log, ["The whole log is randomised, so the logged order is a random one."]
    note = f"{(~ordered).sum():,} shuffled impressions do not record the logged order, and were left out against it."
    return log.select(ordered), [note]


def feature_doubts(
    log: ClickLog, models: Mapping[str, Scorer | None], bias: Bias | None, not_leaks: Sequence[str]
) -> list[str]:
    """Raises if the challenger reads a leak. Returns a doubt for each ranker that needs a lost feature."""
    rest = log.rest()
    challenger = models["challenger"]
    if challenger is not None:
        allowed = [not_leaks] if isinstance(not_leaks, str) else not_leaks
        leaks = find_leaks(rest, log, bias, allowed=allowed)
        refuse({name: problem for name, problem in leaks.items() if _reads(challenger, name, log)})
    # Impressions before the window show what was usual; any after it are not its concern.
    history = log.joined(rest.select(rest["time"] <= log["time"].max())) if "time" in log else log
    return [
        f"The {role} needs the feature {name}, which the newest impressions lack."
        for name in lost_features(history)
        for role, model in models.items()
        if model is not None and _reads(model, name, log)
    ]


def _reads(model: Scorer, feature: str, log: ClickLog) -> bool:
    """By the model's own list of features, or else by whether its scores move with this one."""
    if model.features is not None:
        return normalise(feature) in map(normalise, model.features)
    values = log.candidates.features[:, log.feature_names.index(feature)]
    by_value = np.argsort(values, kind="stable")
    known = np.count_nonzero(~np.isnan(values))
    # Both ends of the range are always probed, since a leak may be rare.
    ends = by_value[:known][[0, -1]]
    spread_out = by_value[:: max(len(values) // PROBED_CANDIDATES, 1)]
    probed = np.concatenate([ends, spread_out])

    # The frame must have every column that the gate gives.
    as_one_list = LoggedLists(probed, np.array([0, len(probed)]), np.ones(len(probed)))
    frame = LogReader(log.candidates, model.schema).of_lists(as_one_list).frame()
    changed = frame.assign(**{feature: np.roll(frame[feature].to_numpy(), len(frame) // 2)})
    return not np.array_equal(model.predict(frame), model.predict(changed))
