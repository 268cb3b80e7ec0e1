"""Features that give the answer away: they would win offline and be absent, or useless, when serving."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from ulter.arrays import Array, centred
from ulter.bias.bias import Bias
from ulter.bias.cells import stratified_rows
from ulter.bias.evidence import click_excess
from ulter.bias.feedback import item_columns
from ulter.bias.layouts import Layouts
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError
from ulter.features.holdout_rates import rates_from_the_holdout
from ulter.logs.log import ClickLog
from ulter.sources.tables.feature_columns import matches
from ulter.tally import Tally

SAMPLE_CELLS = CELL_BUDGET // 5  # candidates x features
MOST_SAMPLED = 100_000  # candidates that were not always clicked, unless more were
POSITION_AGREEMENT = 0.8  # a rank correlation; where position is random, an honest feature's is 0
MOST_POSITION_ROWS = 20_000
FEWEST_POSITION_ROWS = 100  # chance alone cannot reach that agreement with so many
CAUTIOUS_ETA = 0.5  # with no curve, examination is taken to fall this slowly
MOST_NAMED = 5  # leaks in one message
ALMOST_ONE = 1 - 1e-12  # keeps a log finite
# Of a click below the top, whatever the curve says: nothing honest is always clicked there.
HIGHEST_CHANCE = 0.9
# The share of a region's rows that must be clicked. An unmeasured curve may be far too steep, so it needs more.
MOSTLY = {"measured": 0.7, "unmeasured": 0.9}
# Evidence is minus the log of the chance that an honest feature would do as well.
FALSE_ALARM_EVIDENCE = np.log(1000)
MOSTLY_EVIDENCE = 25.0  # higher, because every threshold is tried


class Outcomes(NamedTuple):
    """Sums over the showings of each candidate, or of a region of one feature's values."""

    shown: Array
    hits: Array  # showings with a click or a conversion
    possible: Array  # the most hits that an honest feature can expect, under a cautious curve
    surprise: Array  # minus the log of the most that the chance of a hit on every showing can be


def find_leaks(
    past: ClickLog,
    recent: ClickLog | None = None,
    bias: Bias | None = None,
    *,
    allowed: Sequence[str] = (),
) -> dict[str, str]:
    """Each leaking feature's name, and what is wrong with it. `recent` is the holdout, if there is one."""
    columns = {
        name: column for column, name in enumerate(past.feature_names) if not matches(name, allowed)
    }
    if not columns:
        return {}
    found: list[tuple[str, str]] = []
    if recent is not None:
        found += rates_from_the_holdout(past, recent, bias or Bias.assume(eta=0), columns)
    for log in (past,) if recent is None else (past.joined(recent), recent):
        found += _copies_position(log, columns)
        found += _follows_the_click(log.by_chance_alone, bias, columns)
    return dict(found)


def refuse(leaks: dict[str, str]) -> None:
    """Raise an error that names the leaks, if there are any."""
    if leaks:
        lines = [
            f"The feature {name} {problem}." for name, problem in list(leaks.items())[:MOST_NAMED]
        ]
        advice = "Remove it, or list it under not_leaks if it is known before the page is shown."
        raise DataError("\n".join([*lines, advice]))


def _follows_the_click(
    log: ClickLog, bias: Bias | None, columns: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Values that are clicked more often than their positions are even looked at.

    However good a result is, P(click) <= P(examined). So an honest feature, however strong, cannot pick
    out rows that are nearly all clicked far down the page. A value that is set after the click does.
    """
    if not log.impressions:
        return
    candidates, outcomes = _outcomes_by_candidate(log, bias)
    mostly = MOSTLY["unmeasured" if bias is None or bias.assumed else "measured"]
    needed = FALSE_ALARM_EVIDENCE + np.log(len(columns))
    sample, sampled = _case_control_sample(
        outcomes, min(SAMPLE_CELLS // len(columns), MOST_SAMPLED)
    )
    features = log.candidates.features
    chosen = candidates[sample]
    for name, column in columns.items():
        categorical = name in log.candidates.levels
        if not _impossible_region(features[chosen, column], sampled, categorical, mostly, needed):
            continue
        values = features[candidates, column]  # the sample only says where to look
        region = _impossible_region(values, outcomes, categorical, mostly, needed)
        if region:
            hits, shown = region
            yield (
                name,
                f"seems to be known only after the click: it picks out {shown:,.0f} rows, of which {hits:,.0f} "
                "were clicked or converted, even in positions that few people look at",
            )


def _outcomes_by_candidate(log: ClickLog, bias: Bias | None) -> tuple[Array, Outcomes]:
    """Rows count as they were logged, whatever their weight: a bound on chance needs real tosses."""
    bias = bias or Bias.assume(eta=CAUTIOUS_ETA)
    ceiling = _click_ceiling(log, bias)
    excess = click_excess(log)

    def among_kept(chance: Array) -> Array:
        """A log that keeps clicked impressions more readily multiplies the odds of a click by at most that."""
        return chance * excess / (1 + chance * (excess - 1))

    # Trust bias, or a wrong curve, can make examination flatter than the curve. The square root allows for it.
    possible = among_kept(np.sqrt(ceiling))
    surprise = -np.log(among_kept(ceiling))

    def summarise(_: ClickLog, tally: Tally) -> list[Array]:
        bounds = (
            tally.shown * table[tally.layout, tally.position] for table in (possible, surprise)
        )
        return [
            tally.by_item(sums) for sums in (tally.shown, tally.click, tally.conversion, *bounds)
        ]

    by_item = item_columns(log, bias, np.ones(log.impressions), summarise)
    candidates = np.flatnonzero(np.bincount(log.items.candidate))
    shown, clicks, conversions, *bounds = (
        np.bincount(log.items.candidate, column)[candidates] for column in by_item
    )
    return candidates, Outcomes(shown, np.maximum(clicks, conversions), *bounds)


def _click_ceiling(log: ClickLog, bias: Bias) -> Array:
    """(layouts, deepest position + 1): the click rate of a result that is always clicked at the top."""
    alpha, beta = bias.at(np.arange(log.positions[-1] + 1))
    ceiling = np.minimum(alpha * (1 - beta[:, :1]) + beta, HIGHEST_CHANCE)
    # The best result, at the top, may well be clicked every time.
    ceiling[:, : log.positions[0] + 1] = 1
    return ceiling


def _case_control_sample(outcomes: Outcomes, size: int) -> tuple[Array, Outcomes]:
    """Every candidate that was always clicked, and as many others (`size` at least), weighted to stand for the rest.

    A sample of the first kind could miss a rare leak, and its weights would make one lucky click look like many.
    """
    always = outcomes.hits == outcomes.shown
    size = max(size, int(always.sum()))
    # Candidates are in the order of their hashes, so the first ones are a fair sample.
    groups = [(np.flatnonzero(kind)[:size], kind.sum()) for kind in (always, ~always)]
    sample = np.concatenate([members for members, _ in groups])
    weight = np.concatenate(
        [np.full(len(members), count / max(len(members), 1)) for members, count in groups]
    )
    return sample, Outcomes(*(column[sample] * weight for column in outcomes))


def _impossible_region(
    values: Array, outcomes: Outcomes, categorical: bool, mostly: float, needed: float
) -> tuple[float, float] | None:
    """The hits and showings of the largest region whose hits no honest feature could have."""
    regions = _regions(values, outcomes, categorical)
    is_mostly_hit = (regions.hits >= mostly * regions.shown) & (regions.hits > 0.5)
    regions = Outcomes(*(column[is_mostly_hit] for column in regions))
    chernoff = _evidence_of_excess(regions)
    always = regions.shown - regions.hits < 0.5
    impossible = (always & (regions.surprise > needed)) | (chernoff > MOSTLY_EVIDENCE)
    if not impossible.any():
        return None
    evidence = np.maximum(chernoff, np.where(always, regions.surprise, 0))
    clearest = np.argmax(np.where(impossible, evidence, 0))
    return float(regions.hits[clearest]), float(regions.shown[clearest])


def _evidence_of_excess(regions: Outcomes) -> Array:
    """Chernoff's bound: n tosses at the chance p reach a rate r > p with a chance below exp(-n x KL(r, p))."""
    rate = np.minimum(regions.hits / regions.shown, 1)
    most = np.minimum(regions.possible / regions.shown, ALMOST_ONE)
    divergence = rel_entr(rate, most) + rel_entr(1 - rate, 1 - most)
    return np.where(rate > most, regions.shown * divergence, 0.0)


def _regions(values: Array, outcomes: Outcomes, categorical: bool) -> Outcomes:
    """Sums for each single value, for all but the commonest, and above and below each threshold."""
    distinct, code = np.unique(values, return_inverse=True)  # missing values come last, as one
    by_value = np.array([np.bincount(code, column) for column in outcomes])  # (4, distinct values)
    commonest = by_value[:, [by_value[0].argmax()]]
    # Among many values one may be clicked every time by luck, so each needs that much more surprise.
    alone = by_value - np.array([[0], [0], [0], [np.log(len(distinct))]])
    regions = [alone, by_value.sum(axis=1, keepdims=True) - commonest]
    known = by_value[:, ~np.isnan(distinct)]
    if categorical:
        regions.append(known.sum(axis=1, keepdims=True))
    else:
        regions += [np.cumsum(known, axis=1), np.cumsum(known[:, ::-1], axis=1)]
    return Outcomes(*np.concatenate(regions, axis=1))


def _copies_position(log: ClickLog, columns: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Features that follow the shown position on randomised pages, where no honest one can."""
    sample = log.select(log.randomised).sample(
        min(SAMPLE_CELLS // len(columns), MOST_POSITION_ROWS)
    )
    for rows, strata in stratified_rows(sample, Layouts()):
        if len(strata) < FEWEST_POSITION_ROWS:
            continue
        stratum = pd.factorize(strata)[0]
        features = log.features_of(rows.candidate)
        position = centred(pd.Series(rows.position).rank().to_numpy(), stratum)
        for name, column in columns.items():
            ranks = pd.Series(features[:, column]).rank(na_option="bottom").to_numpy()
            ranks = centred(ranks, stratum)
            lengths = np.linalg.norm(ranks) * np.linalg.norm(position)
            agreement = abs(ranks @ position) / (lengths + 1e-9)
            if agreement >= POSITION_AGREEMENT:
                yield (
                    name,
                    f"copies the shown position even where that is random (correlation {agreement:.2f})",
                )
