"""Is the traffic that measured the curve like the traffic that the curve will correct?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import TINY, Array
from ulter.bias.bias import Finding
from ulter.bias.checks.effects import Effect, finding
from ulter.bias.evidence import evidence_scale
from ulter.logs.log import ClickLog
from ulter.sources.schema import Intervention

SAMPLE_ROWS = 2_000_000  # enough to see a tenth of any limit, in an arm with 1% of the traffic
# few enough that each is well filled
QUERY_BUCKETS = 32
TIME_BUCKETS = 10
# An arm with less than this share of the traffic, and fewer than this many impressions, cannot bend the curve.
SLIVER_SHARE = 0.02
SLIVER_IMPRESSIONS = 200
LEAST_EXPECTED = 5  # in a cell of a chi-squared test, by Cochran's rule
FEWEST_CLICKS = 20  # for the normal approximation
# Clicks vary up to twice as much as Poisson counts, as one person's go together.
CLICK_DISPERSION = 2


def alike(log: ClickLog) -> Finding | None:
    """Randomised and ordinary impressions of the same period should be alike."""
    comparable = log["length"] > 1
    if log.times is not None:
        period = log.times[log.randomised]
        comparable &= (log.times >= period.min()) & (log.times <= period.max())
    log = log.select(comparable).sample(SAMPLE_ROWS)
    if log.randomised.all() or not log.randomised.any():
        return None
    traits = _traits(log)
    traits["list length"] = np.log2(log["length"]).astype(int)
    return finding(
        "traffic",
        [*_mix_differences(traits, log.randomised, log.weights), *_unmoved_click_rate(log)],
        "Randomised and ordinary traffic have the same mix and click rate.",
        "Randomised and ordinary traffic differ in {}, so the curve may not hold for the rest. Choose the pages "
        "to randomise by chance alone, and log both kinds alike.",
    )


def same_traffic(log: ClickLog) -> Finding:
    """Harvesting needs the choice of ranker to be independent of query, device and time."""
    log = log.sample(SAMPLE_ROWS)
    traits = {name: trait for name, trait in _traits(log).items() if name != "ranker"}
    if log.times is not None:
        edges = np.quantile(log.times, np.arange(1, TIME_BUCKETS) / TIME_BUCKETS)
        traits["time"] = np.searchsorted(edges, log.times)
    return finding(
        "traffic",
        list(_mix_differences(traits, log.segment("ranker")[0], log.weights)),
        "The rankers saw the same traffic.",
        "The rankers' traffic differs in {}, which can pass for an effect of position. Split traffic between "
        "them at random, over the same days.",
    )


def _traits(log: ClickLog) -> dict[str, Array]:
    """Ways to class the impressions."""
    traits: dict[str, Array] = {
        name: log.segment(name)[0] for name in ("device", "ranker") if name in log.labels
    }
    if "query_id" in log:
        query = pd.factorize(log.queries)[0]
        traits["query"] = log.queries % np.uint64(QUERY_BUCKETS)
        traits["query frequency"] = np.log2(np.bincount(query)[query]).astype(int)
    return traits


def _mix_differences(traits: dict[str, Array], arm: Array, weight: Array) -> Iterator[Effect]:
    """Each arm against the rest: the share of its traffic that would have to move to give it their mix.

    The test is chi-squared, on each side's mix times its effective size, sum(weight)^2 / sum(weight^2).
    """
    arm = pd.factorize(arm)[0]
    weight = weight.astype(float)
    arms = arm.max() + 1
    squares = np.bincount(arm, weight**2)
    large_arms = np.flatnonzero(
        np.bincount(arm) >= min(SLIVER_SHARE * len(arm), SLIVER_IMPRESSIONS)
    )
    for name, trait in traits.items():
        code = pd.factorize(trait)[0]
        classes = code.max() + 1
        if classes == 1 or arms == 1:
            continue
        table = np.bincount(code * arms + arm, weight, classes * arms).reshape(classes, arms)
        for one in large_arms:
            # A column for this arm and one for the rest, each scaled to its effective size.
            rest = np.delete(table, one, axis=1).sum(axis=1)
            pair = np.column_stack([table[:, one], rest])
            rest_squares = np.delete(squares, one).sum()
            pair *= pair.sum(axis=0) / [squares[one], rest_squares]

            sizes = pair.sum(axis=0)
            own_mix, rest_mix = (pair / sizes).T
            distance = np.abs(own_mix - rest_mix).sum() / 2
            least_expected = pair.sum(axis=1) * sizes.min() / pair.sum()
            common = pair[least_expected >= LEAST_EXPECTED]
            if len(common) > 1 and common.sum(axis=0).all():
                chance = stats.chi2_contingency(common).pvalue
                yield Effect(distance, chance, f"their mix by {name}")


def _unmoved_click_rate(log: ClickLog) -> Iterator[Effect]:
    """A swap leaves most rows where they were, and those should be clicked as ordinary ones are."""
    ordinary = log.select(log["intervention"] == Intervention.NONE)
    swapped = log.select(log["intervention"] == Intervention.SWAP)
    if not ordinary.impressions or not swapped.impressions:
        return
    size = log.positions[-1] + 1
    usual_shown, usual_clicks = _unmoved_by_position(ordinary, size)
    shown, clicks = _unmoved_by_position(swapped, size)
    expected = shown @ (usual_clicks / np.maximum(usual_shown, TINY))
    if expected > FEWEST_CLICKS:
        change = abs(np.log((clicks.sum() + 1) / (expected + 1)))
        variance = CLICK_DISPERSION * (1 / expected + 1 / max(usual_clicks.sum(), 1))
        variance += _sampling_variance(ordinary) + _sampling_variance(swapped)
        chance = 2 * stats.norm.sf(change / np.sqrt(variance))
        yield Effect(1 - np.exp(-change), chance, "the click rate of unmoved results")


def _unmoved_by_position(log: ClickLog, size: int) -> tuple[Array, Array]:
    """The showings and the clicks of results that stand where the ranker put them."""
    rows = log.rows()
    weight = log.weights * evidence_scale(log.weights, log["clicks"])
    unmoved = weight[rows.impression] * (rows.position == rows.logged_rank)
    shown = np.bincount(rows.position, unmoved, size)
    clicks = np.bincount(rows.position, unmoved * rows.click, size)
    return shown, clicks


def _sampling_variance(log: ClickLog) -> float:
    """The relative variance of a sampled log's total weight; 0 if the weights are equal."""
    mean = log.weights.mean(dtype=float)
    return float(log.weights.var(dtype=float) / mean**2 / log.impressions)


def conversions_alike(log: ClickLog) -> Finding | None:
    """A click should convert about as often in randomised traffic as elsewhere, and under each ranker.

    Position does not explain a large gap. Sampling does, or an arm whose conversions were not recorded.
    """
    if not log.has_conversions:
        return None
    arms = {"randomised and ordinary traffic": log.randomised}
    if "ranker" in log.labels:
        ranker = log.segment("ranker")[0]
        arms["the busiest ranker and the others"] = (
            ranker == np.bincount(ranker, log.weights).argmax()
        )
    effects = []
    for where, in_arm in arms.items():
        converted, engaged = np.transpose(
            [_converted_and_engaged(log.select(side)) for side in (in_arm, ~in_arm)]
        )
        if engaged.all() and round(converted.sum()):
            low, high = np.sort(converted / engaged)
            arm_share = engaged[0] / engaged.sum()
            test = stats.binomtest(round(converted[0]), round(converted.sum()), arm_share)
            chance = test.pvalue
            effects.append(
                Effect(1 - low / high, chance, f"{where} ({low:.1%} against {high:.1%})")
            )
    return finding(
        "conversion",
        effects,
        "Clicks convert at the same rate in every arm.",
        "The share of clicks that convert differs between {}. Check that every arm records its conversions. "
        "If the log keeps a sample of the impressions, give each its sample_weight.",
    )


def _converted_and_engaged(log: ClickLog) -> tuple[float, float]:
    """The effective number of conversions, and on the same scale the rows with a click or a conversion."""
    if not log.impressions:
        return 0.0, 0.0
    log = log.sample(SAMPLE_ROWS)
    rows = log.rows()
    weight = log.weights[rows.impression].astype(float)
    engaged = rows.click | rows.conversion
    weight *= evidence_scale(weight, rows.conversion if rows.conversion.any() else engaged)
    return float(weight @ rows.conversion), float(weight @ engaged)
