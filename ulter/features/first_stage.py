"""The rank that the reranker was given for each result.

That is `first_stage_position`, if the log has it. Otherwise it is the logged order, but only where none of our own
versions ordered the page: a model trained on its own output, as if that were its input, drifts further every night.
There the result keeps the rank that the first stage last gave it for that query.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.feedback import item_columns
from ulter.errors import DataError
from ulter.logs.log import ClickLog
from ulter.scoring import FIRST_STAGE, Schema
from ulter.sources.schema import DAY

FEWEST_RESULTS = 4  # in a list; a shorter one falls in a model's order too often by chance
SAMPLE_ROWS = 200_000
LIVE_SHARE = 0.05  # of a day's telling lists in a version's order, for it to count as live that day
TIED = 1e-5  # of the scores' spread: an engine adds in float32


class Version(Protocol):
    """What is needed here of a ranker that may once have been live."""

    @property
    def trained_until(self) -> pd.Timestamp | None: ...

    @property
    def rerank_depth(self) -> int | None: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def forms(self) -> Mapping[str, "Version"]: ...

    def score_items(self, log: ClickLog, depth: int | None = None) -> Array: ...


def first_stage_ranks(log: ClickLog, logged: Array | None = None) -> Array:
    """For each of `log.items`, from 1; NaN where it is unknown. Give a log `by_logged_order()`.

    `logged` is each item's logged rank, if that is at hand: it saves a pass over the log.
    """
    candidate = log.items.candidate
    given = log.candidates.first_stage[candidate]
    if given.all():
        return given.astype(np.float32)
    ours = log.versions != 0
    rank = logged
    if rank is None or ours.any():
        rank = _mean_logged_rank(log, log.weights * ~ours)
    if log.earlier_ranks is not None:
        rank = np.where(np.isnan(rank), log.earlier_ranks[candidate], rank)
    return np.where(given > 0, given, rank).astype(np.float32)


def _mean_logged_rank(log: ClickLog, weight: Array) -> Array:
    no_bias = Bias.assume(eta=0)
    columns = item_columns(
        log, no_bias, weight, lambda _, tally: [tally.mean_logged_rank()], np.float32
    )
    return columns[0]


def reranked_to(depth: int | None, log: ClickLog, score: Callable[[Array], Array]) -> Array:
    """A score for each of `log.items`, as the service orders them: only the first stage's top `depth` may move.

    `score` is given a mask of those items, and returns their scores.
    """
    offsets = log.items.offsets
    sizes = np.diff(offsets)
    if depth is None or depth >= sizes.max():
        return score(np.ones(offsets[-1], bool))
    rank = first_stage_ranks(log)
    if np.isnan(rank).any():
        rank = np.where(np.isnan(rank), _mean_logged_rank(log, log.weights), rank)
    list_of = np.repeat(np.arange(len(sizes)), sizes)
    place = np.empty(len(rank))
    place[np.lexsort((rank, list_of))] = np.arange(len(rank)) - offsets[list_of]
    on_top = place < depth
    top_scores = score(on_top)
    step = top_scores.std() or 1.0
    scores = top_scores.min() - step * place
    scores[on_top] = top_scores
    return scores


def with_first_stage(log: ClickLog, versions: Callable[[], Sequence[Version]] = list) -> ClickLog:
    """The log, knowing which impressions our own versions ordered, and what the first stage did before.

    `versions` loads the models that may have been live. It is called only if the log does not say.
    """
    if log.earlier_ranks is not None or (log.candidates.first_stage > 0).all():
        return log
    if "model_version" not in log and log.times is not None:
        dated = [version for version in versions() if version.trained_until]
        # Oldest first, since each is checked on the ranks that those before it have left standing.
        for version in sorted(dated, key=_last_moment):
            log = log.with_versions(np.where(_ordered_by(version, log), -1, log.versions))
    if not log.versions.any():
        return log
    return replace(log, earlier_ranks=_latest_ranks(log.select(log.versions == 0)))


def _last_moment(version: Version) -> int:
    """That of its data, in microseconds since 1970."""
    return int(pd.Timestamp(version.trained_until).as_unit("us").asm8.astype(np.int64))


def _latest_ranks(log: ClickLog) -> Array:
    """For every candidate, the logged rank of its query and result when this log last showed them; else NaN."""
    known = log.candidates
    if not log.queries.any():
        return np.full(len(known), np.nan, np.float32)
    last_of_query = pd.Series(log.moments).groupby(log.queries).transform("max")
    latest = last_of_query.to_numpy() == log.moments
    rows = log.select(latest & (log.queries > 0)).rows()
    rows = rows.where(rows.logged_rank > 0)
    ranks = pd.Series(rows.logged_rank).groupby(known.result_keys(rows.candidate)).mean()
    return ranks.reindex(known.result_keys(np.arange(len(known)))).to_numpy(np.float32)


def _ordered_by(version: Version, log: ClickLog) -> Array:
    """Which impressions one of this version's forms ordered, as its own scores tell."""
    assert log.times is not None
    after = log.times > _last_moment(version)
    ordered = np.zeros(log.impressions, bool)
    unclaimed = log.versions == 0
    if not (after & unclaimed).any():
        return ordered
    log = replace(log, earlier_ranks=_latest_ranks(log.select(~after & unclaimed)))
    # Most versions were live for a few days or none, and a sample shows which.
    sample = log.select(after & unclaimed).sample(SAMPLE_ROWS)
    live_days = np.unique(sample["time"][_in_its_order(version, sample)] // DAY)
    suspect = after & unclaimed & np.isin(log["time"] // DAY, live_days)
    if suspect.any():
        ordered[suspect] = _in_its_order(version, log.select(suspect))
    return ordered


def _in_its_order(version: Version, log: ClickLog) -> Array:
    """Which impressions stand in the order of one of its forms, on days when enough of them do."""
    assert log.times is not None
    # Scored as it would have been if live: on the first stage's earlier ranks, and not on the logged ones.
    part = log.by_logged_order().with_versions(np.full(log.impressions, -1))
    ordered = np.zeros(log.impressions, bool)
    logged = _mean_logged_rank(part, part.weights)
    before = first_stage_ranks(part)
    offsets = part.items.offsets
    day = pd.factorize(log.times // DAY)[0]
    long_enough = np.diff(offsets) >= FEWEST_RESULTS
    # A list that still stands as the first stage had it says nothing of who is ordering pages now.
    complete = np.logical_and.reduceat(~np.isnan(before), offsets[:-1])
    unchanged = complete & _in_order(-before, logged, offsets)

    for form in version.forms.values():
        try:
            matches = _in_order(form.score_items(part), logged, offsets)
            if form.rerank_depth and form.rerank_depth < np.diff(offsets).max():
                matches |= _in_order(form.score_items(part, form.rerank_depth), logged, offsets)
        except DataError:
            continue  # the log has lost its features, so it cannot be ordering the log
        checkable = complete if FIRST_STAGE in form.schema.needs else np.ones_like(complete)
        telling = (checkable & long_enough & ~unchanged)[part.lists]
        in_its_order = np.bincount(day, telling & matches[part.lists])
        tried = np.bincount(day, telling)
        live = in_its_order > LIVE_SHARE * tried
        # On a day when no list could be checked, the safe guess is that it was live.
        live |= np.bincount(day, checkable[part.lists]) == 0
        ordered |= live[day] & (matches | ~checkable)[part.lists]
    return ordered


def _in_order(scores: Array, rank: Array, offsets: Array) -> Array:
    """For each list, whether `scores` fall as `rank` rises. A list with an unknown rank is not in order."""
    list_of = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    from_the_top = scores[np.lexsort((rank, list_of))]
    spread = np.nanstd(scores) if np.isfinite(scores).any() else 0.0
    rises = np.append(False, np.diff(from_the_top) > TIED * spread)
    rises[offsets[:-1]] = False
    return ~np.logical_or.reduceat(rises | np.isnan(rank), offsets[:-1])
