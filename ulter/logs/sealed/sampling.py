"""Choose a night's sample: priority sampling (Duffield, Lund and Thorup, JACM 2007) of whole impressions.

Each impression has a `draw`, which is uniform in [0, 1), and an `importance` of 1 or more. It is kept if its draw is
below its chance, which is its day's chance times its importance. It then stands for 1 / chance impressions, so every
weighted sum is an unbiased estimate of the whole log's.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ulter.arrays import Array, Salt, combine, uniform
from ulter.logs.cutting import entries, taken, with_parts
from ulter.logs.log import ClickLog
from ulter.logs.pieces import Piece
from ulter.logs.screening import THIN_TRAFFIC
from ulter.sources.schema import DAY, Intervention

# About how much of the sample these pages get, where the log itself has fewer of them.
RANDOMISED_SHARE = 0.3
CONVERTED_SHARE = 0.2
# A visitor with more pages in one period is sampled page by page, so that no one draw decides much.
MOST_PAGES_OF_ONE = 40


def with_draws(pieces: Iterable[Piece], log: ClickLog) -> Iterator[Piece]:
    """A period's pieces, with the same `draw`, `importance`, time and weight for all fragments of an impression.

    `log` holds all their impressions, and knows which are sound. The likeliest fragments come first, so that a
    sample reads only the beginning of each part.
    """
    by_impression = {
        "draw": _draws(log),
        "importance": _importance(log),
        "time": log["time"],
        "sample_weight": log.weights,
    }
    keys = pd.Index(log["key"])
    for piece in pieces:
        impression = keys.get_indexer(piece["key"])
        parts = {name: column[impression] for name, column in by_impression.items()}
        order = np.lexsort((piece["key"], parts["draw"] / parts["importance"]))
        yield taken(with_parts(piece, parts), order)


def _draws(log: ClickLog) -> Array:
    """One visitor's pages share their draw on every day, so the sample has whole histories."""
    visitor = np.where(log.users > 0, log.users, log.sessions)
    number, _ = pd.factorize(visitor)
    is_usual = (visitor > 0) & (np.bincount(number)[number] <= MOST_PAGES_OF_ONE)
    return uniform(combine(np.where(is_usual, visitor, log["key"]), Salt.NIGHTS_SAMPLE))


def _importance(log: ClickLog) -> Array:
    importance = np.ones(log.impressions)
    is_randomised = log["intervention"] != Intervention.NONE
    kinds = ((is_randomised, RANDOMISED_SHARE), (log.has_conversion, CONVERTED_SHARE))
    for is_of_kind, share in kinds:
        # A robot's page on its own would not give the robot away.
        favoured = is_of_kind & log.sound
        if favoured.any():
            odds_against = (~favoured).sum() / favoured.sum()
            factor = odds_against * share / (1 - share)
            importance[favoured] = np.maximum(importance[favoured], factor)
    return importance


@dataclass(frozen=True)
class Chances:
    """An ordinary impression's chance: 0 before `first_day`, then `earlier`, and `recent` from `recent_day` on."""

    first_day: int
    recent_day: int
    earlier: float
    recent: float

    @classmethod
    def planned(
        cls,
        rows_by_day: Counter[int],
        most_rows: int,
        recent_days: float,
        recent_share: float,
        useful_days: float | None,
    ) -> "Chances":
        """Those that would keep `most_rows` ordinary rows, with at least `recent_share` of them in the latest days."""
        days, rows = np.transpose(sorted(rows_by_day.items()))
        usual = np.quantile(rows, 0.5, weights=rows, method="inverted_cdf")
        last_day = int(days[rows >= THIN_TRAFFIC * usual][-1])  # a wrong clock may be far later
        recent_day = last_day - int(np.ceil(recent_days))
        first_day = int(days[0]) if useful_days is None else recent_day - int(np.ceil(useful_days))

        recent_rows = int(rows[days >= recent_day].sum())
        earlier_rows = int(rows[(days >= first_day) & (days < recent_day)].sum())
        alike = most_rows / (recent_rows + earlier_rows)
        recent = min(max(alike, recent_share * most_rows / recent_rows), 1.0)
        earlier = (most_rows - recent * recent_rows) / earlier_rows if earlier_rows else recent
        return cls(first_day, recent_day, min(earlier, recent), recent)

    def on(self, day: Array) -> Array:
        """For each of these days."""
        return np.where(day >= self.recent_day, self.recent, self.earlier) * (day >= self.first_day)

    def lowered_to_fit(self, pieces: Sequence[Piece], most_rows: int) -> "Chances":
        """Important impressions take more than their share of the room, so all the chances may have to fall."""
        priorities = []
        lengths = []
        for piece in pieces:
            chance = self.on(piece["time"] // DAY) * piece["importance"]
            kept = np.flatnonzero(piece["draw"] < chance)
            priorities.append(piece["draw"][kept] / chance[kept])
            lengths.append(piece["length"][kept])
        priority = np.concatenate(priorities)
        order = np.argsort(priority)
        fitting = np.cumsum(np.concatenate(lengths)[order]).searchsorted(most_rows, "right")
        factor = priority[order[fitting]] if fitting < len(order) else 1.0
        return replace(self, earlier=self.earlier * factor, recent=self.recent * factor)

    def sample_of(self, piece: Piece) -> Piece:
        """The fragments that are kept, with their `chance` and weight. An `is_extra` one is kept for its importance."""
        ordinary = self.on(piece["time"] // DAY)
        chance = np.minimum(ordinary * piece["importance"], 1)
        kept = np.flatnonzero(piece["draw"] < chance)
        sample = taken(piece, kept)
        parts = {
            "chance": chance[kept].astype(np.float32),
            "sample_weight": (sample["sample_weight"] / chance[kept]).astype(np.float32),
            "is_extra": sample["draw"] >= ordinary[kept],
        }
        return with_parts(sample, parts)


def enough_for(piece: Piece, chance: float) -> Piece:
    """The fragments that a sample could keep if no ordinary impression's chance is above this."""
    kept = np.flatnonzero(piece["draw"] < chance * piece["importance"])
    return piece if len(kept) == piece.size_of("draw") else taken(piece, kept)


def features_of_sample(feature_pieces: Sequence[Piece], sample: Sequence[Piece]) -> list[Piece]:
    """A table that is keyed by impression grows with the log, so only the sample's rows of it are kept."""
    keys = pd.Index(pd.unique(np.concatenate([piece["key"] for piece in sample])))
    cut = []
    for piece in feature_pieces:
        if "impression_id" in piece.facts["keys"]:
            is_kept = keys.get_indexer(piece["scope"]) >= 0
            is_kept[0] = True  # a table needs a row
            kept = np.flatnonzero(is_kept)
            cut.append(
                with_parts(piece, {name: entries(piece[name], kept) for name in piece.parts})
            )
        else:
            cut.append(piece)
    return cut
