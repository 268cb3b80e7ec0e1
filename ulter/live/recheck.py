"""Keep looking at the results below a busy query's page, since one whose appeal has jumped cannot show it from there.

The bonus for exploration fades as a result becomes well known, so alone it would find such a change only after weeks.
"""

import numpy as np

from ulter.arrays import Array

# Exposure here is that of about the last day; see `Trend`.
ENOUGH_EXPOSURE = 2.5  # a result that nearly everybody wants would have had a click by then
MOST_SHARE = 0.02  # of the query's exposure, for all the results below its page together
# A query with this much exposure has the whole of that share, and a quieter one less. It is about 700 pages a day.
BUSY_EXPOSURE = 1500.0


def recheck(scores: Array, recent: Array, slots: int) -> Array:
    """What to add to the scores so that one result from below the page takes its last slot. Often that is nothing.

    Args:
        recent: (results, 2) of the last day's clicks and exposure.
        slots: how many of the results the page shows.
    """
    added = np.zeros(len(scores))
    if slots < 2 or slots >= len(scores):
        return added
    exposure = np.maximum(recent[:, 1], 0.0)
    total = float(exposure.sum())
    allowed = MOST_SHARE * total * min(total / BUSY_EXPOSURE, 1.0)
    if allowed <= 1:  # most queries are this quiet, and are spared the sort
        return added
    best_first = np.argsort(-scores)
    below = best_first[slots:]
    # One that has just left the page has had much exposure, and must not use up the others' share.
    spent = np.minimum(exposure[below], ENOUGH_EXPOSURE).sum()
    if spent + 1 >= allowed:
        return added

    # The least seen comes first, unless another has just been clicked.
    hope = (np.maximum(recent[below, 0], 0.0) + 0.5) / (exposure[below] + 1)
    if hope.max() < 0.5 / (ENOUGH_EXPOSURE + 1):
        return added
    chosen = below[np.argmax(hope)]
    just_above_the_last = (scores[best_first[slots - 2]] + scores[best_first[slots - 1]]) / 2
    added[chosen] = just_above_the_last - scores[chosen]
    return added
