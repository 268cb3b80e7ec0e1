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
            is_known = before > 0
            moves = np.bincount(rows.position, is_known & (before != rows.position))
            due = np.bincount(rows.position, np.where(is_known, chance, 0))
            for at in np.flatnonzero(due):
                missing_share = max(1 - moves[at] / due[at], 0)
                p_value = stats.poisson.cdf(moves[at], due[at] / 2)
                effects.append(Effect(missing_share, p_value, str(at)))
    return finding(
        "pinned",
        effects,
        "Randomising moves every slot.",
        "Position {} keeps its result when a page is randomised, as an advert does. Log pinned = 1 on such rows.",
    )


def _shown_before(log: ClickLog, rows: Rows) -> Array:
    """Where the same result stood in another of these impressions; 0 if in none."""
    doc = log.candidates.doc[rows.candidate]
    earlier = pd.Series(rows.position).groupby(doc).shift(fill_value=0)
    return np.asarray(earlier)


def padding(log: ClickLog) -> Finding | None:
    """The share of rows that hold an id which is shown several times in one list, and never clicked."""
    sample = log.sample(SAMPLE_ROWS)
    rows = sample.rows()
    doc = pd.factorize(sample.candidates.doc[rows.candidate])[0]
    again = pd.Series(combine(rows.impression, doc)).duplicated().to_numpy()
    repeats = np.bincount(doc, again)
    repeats[np.bincount(doc, rows.click) > 0] = 0
    is_dummy = doc == repeats.argmax()
    padded = np.unique(rows.impression[again & is_dummy])
    if not repeats.any() or len(padded) < FEWEST_PADDED:
        return None
    example = rows.candidate[is_dummy][:1]
    name = sample.candidates.ids(example, "doc_id").iloc[0][:50]
    effect = Effect.exact(float(is_dummy.mean()), matters=True)
    return finding(
        "padding",
        [effect._replace(where=repr(name))],
        "",
        "Short lists seem to be filled with the id {}, so low positions look unseen. List it under `padding`.",
    )
