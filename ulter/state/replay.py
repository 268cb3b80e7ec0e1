"""Feed a log to a state. Training and the gate both do it here."""

import numpy as np

from ulter.arrays import Array
from ulter.bias.evidence import common_queries
from ulter.bias.feedback import evidence_weight, item_columns
from ulter.logs.log import ClickLog
from ulter.state.correction import Correction, Showings
from ulter.state.every_page import every_showing
from ulter.state.state import State
from ulter.state.visitors import visitor_weights
from ulter.tally import Tally

FEWEST_PEOPLE = 3  # a query that fewer made may be personal, and is not remembered


def storable_queries(log: ClickLog) -> Array:
    return common_queries(log, log.folded_queries, FEWEST_PEOPLE)


def replay(state: State, log: ClickLog, queries: Array, *, take_back: bool = False) -> None:
    """Add the log's pages and their outcomes, for these folded `queries` only. Each page has its visitor's weight.

    The rows of one result are added up first, each faded to the log's last moment. That gives the same sums as adding
    them one by one, and far sooner.

    A night's sample stands for all the pages of its time, so the state gets those, as far back as they are at hand.
    Only `take_back` goes by the sample's own pages.
    """
    if log.impressions and log.unsampled and not take_back:
        for signal in state.signals:
            for own in every_showing(log, state.correction, signal.half_life_days, FEWEST_PEOPLE):
                state.update_signal(signal, own)
        log = log.select(log["time"] < log.unsampled.since)
    if not log.impressions:
        return
    for signal in state.signals:
        showings = _showings(log, state.correction, signal.half_life_days)
        showings = showings.where(np.isin(showings.query, queries))
        state.update_signal(signal, showings.taken_back() if take_back else showings)


def _showings(log: ClickLog, correction: Correction, half_life_days: float | None) -> Showings:
    def by_item(_: ClickLog, tally: Tally) -> list[Array]:
        return [tally.by_item(sums) for sums in correction.clicks_and_exposure(tally)]

    log = correction.with_tamed_values(log)
    is_dated = log.times is not None
    fading = log.recency(half_life_days if is_dated else None)
    weight = evidence_weight(log, fading * visitor_weights(log))
    clicks, exposure = item_columns(log, correction.bias, weight, by_item)
    shown = log.items.candidate
    time = np.broadcast_to(log["time"].max() if is_dated else 0, len(shown))
    query = log.candidates.folded_query[shown]
    return Showings(query, log.candidates.doc[shown], clicks, exposure, time)
