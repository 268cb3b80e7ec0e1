"""What makes a comparison fair: impressions that neither ranker has seen, and features that serving will have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.errors import SettingsError
from ulter.features.changes import lost_features
from ulter.features.leaks import find_leaks, refuse
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY, normalise

PROBED_CANDIDATES = 50_000  # a model that reads a feature shows it on far fewer


def unseen_part(
    log: ClickLog, models: Mapping[str, Any], trained_until: Any
) -> tuple[ClickLog, str, list[str]]:
    """The impressions beyond what `models` learnt from, what may be claimed of them, and notes."""
    notes, kind = [], "later impressions" if "time" in log else "held-out impressions"
    for role, model in models.items():
        if model is None:
            continue
        seen, until = (
            getattr(model, "seen", None),
            getattr(model, "trained_until", None) or trained_until,
        )
        if (
            seen
            and role == "champion"
            and "time" in log
            and (seen.time or 0) > log["time"].max() + DAY
        ):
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
    try:
        if isinstance(until, int | float):
            raise TypeError
        return int(
            pd.to_datetime(until, format="ISO8601", utc=True)
            .as_unit("us")
            .to_datetime64()
            .astype(np.int64)
        )
    except (ValueError, TypeError, AttributeError):
        raise SettingsError(
            f"trained_until must be a time such as 2026-03-01T00:00Z, not {until!r}."
        ) from None


def ordered_part(log: ClickLog) -> tuple[ClickLog, list[str]]:
    """The impressions on which the logged order can be a rival."""
    if (ordered := log.order_is_logged).all():
        return log, []
    if log.whole.randomised.all():
        return log, ["The whole log is randomised, so the logged order is a random one."]
    note = f"{(~ordered).sum():,} shuffled impressions do not record the logged order, and were left out against it."
    return log.select(ordered), [note]


def feature_doubts(
    log: ClickLog, models: Mapping[str, Any], bias: Bias | None, not_leaks: Sequence[str]
) -> list[str]:
    """Raises if the challenger reads a leak. Returns a doubt for each ranker that needs a lost feature."""
    rest, challenger = log.rest(), models["challenger"]
    if challenger is not None:
        leaks = find_leaks(
            rest, log, bias, allowed=[not_leaks] if isinstance(not_leaks, str) else not_leaks
        )
        refuse({name: problem for name, problem in leaks.items() if _reads(challenger, name, log)})
    # Impressions before the window show what was usual; any after it are not its concern.
    history = log.joined(rest.select(rest["time"] <= log["time"].max())) if "time" in log else log
    return [
        f"The {role} needs the feature {name}, which the newest impressions lack."
        for name in lost_features(history)
        for role, model in models.items()
        if model is not None and _reads(model, name, log)
    ]


def _reads(model: Any, feature: str, log: ClickLog) -> bool:
    """By the model's own list of features, or else by whether its scores move with this one."""
    if getattr(model, "features", None) is not None:
        return normalise(feature) in map(normalise, model.features)
    values = log.candidates.features[:, log.feature_names.index(feature)]
    by_value = np.argsort(values, kind="stable")
    known = np.count_nonzero(~np.isnan(values))
    # Both ends of the range are always probed, since a leak may be rare.
    probed = np.concatenate(
        [by_value[:known][[0, -1]], by_value[:: max(len(values) // PROBED_CANDIDATES, 1)]]
    )
    frame = log.frame_of(probed)
    changed = frame.assign(**{feature: np.roll(frame[feature].to_numpy(), len(frame) // 2)})
    return not np.array_equal(model.predict(frame), model.predict(changed), equal_nan=True)
