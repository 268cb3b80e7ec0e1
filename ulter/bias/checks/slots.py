"""Is every slot the ranker's? An advert or a filler that is not marked bends the curve."""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, combine
from ulter.bias.bias import Finding
from ulter.bias.cells import stratified_rows
from ulter.bias.checks.effects import Effect, finding
from ulter.bias.layouts import Layouts
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

SAMPLE_ROWS = 200_000
FEWEST_PADDED = 20  # impressions


def pinned(log: ClickLog) -> Finding:
    """The share of the moves that randomising should have made at one position, and did not."""
    effects = []
    for design in (Intervention.SWAP, Intervention.SHUFFLE):
        sample = log.select(log["intervention"] == design).sample(SAMPLE_ROWS)
        for rows, _ in stratified_rows(sample, Layouts()):
            slots = np.bincount(rows.impression)[rows.impression]
            # Every design moves a slot at least once in as many tries as there are slots.
            chance = 1 - 1 / slots if design == Intervention.SHUFFLE else (slots > 1) / slots
            before = np.where(rows.logged_rank > 0, rows.logged_rank, _shown_before(sample, rows))
            moves, due = (
                np.bincount(rows.position, (before > 0) * own)
                for own in (before != rows.position, chance)
            )
            effects += [
                Effect(
                    max(1 - moves[at] / due[at], 0),
                    stats.poisson.cdf(moves[at], due[at] / 2),
                    str(at),
                )
                for at in np.flatnonzero(due)
            ]
    return finding(
        "pinned",
        effects,
        "Randomising moves every slot.",
        "Position {} keeps its result when a page is randomised, as an advert does. Log pinned = 1 on such rows.",
    )


def _shown_before(log: ClickLog, rows: Rows) -> Array:
    """Where the same result stood in another of these impressions; 0 if in none."""
    earlier = (
        pd.Series(rows.position).groupby(log.candidates.doc[rows.candidate]).shift(fill_value=0)
    )
    return np.asarray(earlier)


def padding(log: ClickLog) -> Finding | None:
    """The share of rows that hold an id which is shown several times in one list, and never clicked."""
    sample = log.sample(SAMPLE_ROWS)
    rows = sample.rows()
    doc = pd.factorize(sample.candidates.doc[rows.candidate])[0]
    again = pd.Series(combine(rows.impression, doc)).duplicated().to_numpy()
    repeats = np.bincount(doc, again) * (np.bincount(doc, rows.click) == 0)
    is_dummy = doc == repeats.argmax()
    if not repeats.any() or len(np.unique(rows.impression[again & is_dummy])) < FEWEST_PADDED:
        return None
    name = sample.candidates.ids(rows.candidate[is_dummy][:1], "doc_id").iloc[0][:50]
    return finding(
        "padding",
        [Effect.exact(float(is_dummy.mean()), matters=True)._replace(where=repr(name))],
        "",
        "Short lists seem to be filled with the id {}, so low positions look unseen. List it under `padding`.",
    )
