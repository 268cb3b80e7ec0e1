"""What memory learns from the pages that a night's sample stands for: all of them, in the latest periods."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.evidence import common_among, evidence_scale
from ulter.bias.layouts import Layouts
from ulter.logs.log import ClickLog, Rows
from ulter.logs.pieces import Piece
from ulter.logs.sums import CLICKED, CONVERTED, UNSEEN
from ulter.logs.unsampled import PageRun, Unsampled
from ulter.sources.schema import DAY
from ulter.state.correction import Correction, RowOutcomes, Showings
from ulter.state.signal import MOST_KEYS
from ulter.state.visitors import VisitorWeights


def every_showing(
    log: ClickLog, correction: Correction, half_life_days: float | None, fewest_people: int
) -> Iterator[Showings]:
    """For each period, its pages from the sample's first moment to its last, faded to the last."""
    unsampled = log.unsampled
    assert unsampled
    first = max(int(log["time"].min()), unsampled.since)
    last = int(log["time"].max())
    if "weights" not in unsampled.derived:
        unsampled.derived["weights"] = _weights(log, unsampled, fewest_people)

    for period, weight in zip(unsampled.periods, unsampled.derived["weights"], strict=True):
        outline = period.outline
        sums = np.zeros((2, outline.size_of("result_doc")))
        for run in period.runs(first, last, unsampled.known_until):
            own = weight[run.pages]
            if half_life_days:
                age_days = (last - outline["time"][run.pages]) / DAY
                own = own * 0.5 ** (age_days / half_life_days)
            by_row = np.repeat(own, outline["length"][run.pages])
            corrected = correction.clicks_and_exposure(_outcomes(outline, run, correction))
            for total, values in zip(sums, corrected, strict=True):
                total += np.bincount(run.result, by_row * values, len(total))
        clicks, exposure = sums
        shown = np.flatnonzero(exposure)
        if len(shown):
            query, doc = outline["result_query"][shown], outline["result_doc"][shown]
            yield Showings(query, doc, clicks[shown], exposure[shown], np.full(len(shown), last))


def _outcomes(outline: Piece, run: PageRun, correction: Correction) -> RowOutcomes:
    lengths = outline["length"][run.pages]
    page = np.repeat(np.arange(len(lengths)), lengths)
    click, conversion, unseen = (
        (run.outcomes & bit > 0).view(np.int8) for bit in (CLICKED, CONVERTED, UNSEEN)
    )
    rows = Rows(page, run.result, run.result, run.position, run.position, click, conversion, unseen)

    bias = correction.bias
    layout = np.zeros(len(page), np.int32)
    if bias.by in outline.facts["labels"]:
        words = list(outline.facts["labels"][bias.by].values())
        codes = outline[f"segment:{bias.by}"][run.pages]
        layout = Layouts(bias.by, bias.layouts).named(words)[codes][page]
    value = correction.tamed(run.value) if correction.label.value else run.value
    attention = bias.attention(rows)
    return RowOutcomes(
        layout, run.position, attention, np.ones(len(page)), click, conversion, value
    )


def _weights(log: ClickLog, unsampled: Unsampled[ClickLog], fewest_people: int) -> list[Array]:
    """For each period, how much each page counts. That is 0 for a robot's, and for a query that is not remembered."""
    outlines = [period.outline for period in unsampled.periods]
    if not outlines:
        return []
    user, query, clicks, length, own_weight = map(
        unsampled.column, ("user", "query", "clicks", "length", "weight")
    )
    # Some of screening's rules need features, so they can find their users only in the sample.
    set_aside = log.columns["user_id"][~log.sound] if "user_id" in log else user[:0]
    robots = np.setdiff1d(set_aside, np.append(log.whole.users, 0))
    is_sound = ~np.logical_or.reduce([np.isin(user, robots), *unsampled.set_aside.values()])
    common = common_among(user[is_sound], query[is_sound], fewest_people)
    counts = is_sound & _is_worth_a_key(query, length, common)
    weight = counts * own_weight * np.float32(evidence_scale(own_weight, clicks))

    ends = np.cumsum([outline.size_of("time") for outline in outlines])[:-1]
    by_period = np.split(weight, ends)
    if "user_id" in log or "session_id" in log:
        visitors = VisitorWeights()
        for outline, own, sound in zip(outlines, by_period, np.split(is_sound, ends), strict=True):
            person = np.where(outline["user"] > 0, outline["user"], outline["session"])
            own[sound] *= visitors.of(
                person[sound], outline["query"][sound], outline["time"][sound]
            )
    return by_period


def _is_worth_a_key(query: Array, length: Array, common: Array) -> Array:
    """For each page. Memory keeps only its best-known results, so those of the rarest queries need not be added up."""
    number, distinct = pd.factorize(query)
    pages = np.bincount(number) * pd.Series(distinct).isin(common).to_numpy()
    most_queries = int(1.5 * MOST_KEYS / length.mean())
    busiest = np.lexsort((distinct, -pages))[:most_queries]
    is_worth = np.zeros(len(distinct), bool)
    is_worth[busiest] = pages[busiest] > 0
    return is_worth[number]
