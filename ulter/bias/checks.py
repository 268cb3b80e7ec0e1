"""Checks on the assumptions behind a curve. Each reports an effect size, not only a p-value."""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, centred, combine, first_of
from ulter.bias.bias import Bias, Finding, extend
from ulter.bias.cells import Cells, randomised_rows
from ulter.bias.estimators.regression import feature_ranks
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

LIMITS = {
    "randomness": 0.15,
    "traffic": 0.25,
    "conversion": 0.5,
    "stability": 0.25,
    "cascade": 0.5,
    "selection": 0.1,
    "identification": 0.25,
    "drift": 0.35,
}
CHANCE = 1e-3  # a finding counts as real below this p-value
SAMPLE_ROWS = 400_000
SAMPLE_CLICKS = 15_000

Effect = tuple[float, float, str]  # size, p-value, what it was seen in


def _finding(name: str, effects: list[Effect], fine: str, wrong: str) -> Finding:
    """The largest effect that is beyond chance, allowing for how many were looked at."""
    real = [effect for effect in effects if effect[1] * len(effects) < CHANCE]
    size, _, where = max(real or effects, default=(0.0, 1.0, ""))
    return Finding(name, float(size), LIMITS[name], bool(real), wrong.format(where) if real else fine)


def _correlation(x: Array, y: Array, where: str) -> Effect:
    scale = np.sqrt((x @ x) * (y @ y))
    if scale < 1e-9:
        return 0.0, 1.0, where
    return (abs(x @ y) / scale, 2 * stats.norm.sf(abs(x @ y) / (np.linalg.norm(x * y) + 1e-12)), where)


def randomness(log: ClickLog, layout: Array) -> Finding:
    """Within a stratum, position must not depend on the ranker's order, a feature or the result."""
    effects = []
    for design in (Intervention.SWAP, Intervention.SHUFFLE):
        sample = log.select(log["intervention"] == design).sample(SAMPLE_ROWS // 2)
        for rows, strata in randomised_rows(sample, layout):
            stratum = pd.factorize(strata)[0]
            if not len(stratum):
                continue
            position = centred(rows.position.astype(float), stratum)
            known = rows.logged_rank > 0
            if design == Intervention.SHUFFLE and known.any():
                original = centred(rows.logged_rank[known].astype(float), stratum[known])
                effects.append(_correlation(position[known], original, "the original position"))
            candidate = log.item_candidate[rows.item]
            names = [name for name in log.feature_names if name not in log.candidates.levels]
            distinct, of_row = np.unique(candidate, return_inverse=True)
            for name, column in zip(names, feature_ranks(log, distinct).T, strict=False):
                effects.append(_correlation(position, centred(column[of_row], stratum), f"the feature {name}"))
            effects.append(_sticking(position, combine(log.candidates.result_keys(candidate), strata)))
    return _finding(
        "randomness",
        effects,
        "Randomised positions look random.",
        "The position of randomised results is correlated with {}. Check the randomiser, and log "
        "shuffle_depth if only the top is shuffled.",
    )


def _sticking(position: Array, result: Array) -> Effect:
    """Does a result that is shown again come back to the same place?"""
    order = np.argsort(result, kind="stable")
    again = result[order][1:] == result[order][:-1]
    size, chance, where = _correlation(
        position[order][1:][again], position[order][:-1][again], "where they were shown before"
    )
    positive = position[order][1:][again] @ position[order][:-1][again] > 0
    return (size, chance, where) if positive and again.sum() >= 100 else (0.0, 1.0, where)


def _mix_differences(log: ClickLog, arm: Array, *, by_time: bool, skip: str = "") -> list[Effect]:
    """How unlike the arms' mixes are: the share of one's traffic that would have to move."""
    traits: dict[str, Array] = {
        name: log[f"segment:{name}"] for name in ("device", "ranker") if name in log.labels and name != skip
    }
    if "query_id" in log:
        query, _ = pd.factorize(log["query_id"])
        traits["query"] = log["query_id"] % np.uint64(32)
        traits["query frequency"] = np.log2(np.bincount(query)[query]).astype(int)
    if by_time and "time" in log:
        traits["time"] = np.searchsorted(np.quantile(log["time"], np.arange(1, 10) / 10), log["time"])
    if not by_time:
        traits["list length"] = np.log2(log["length"]).astype(int)
    arm = pd.factorize(arm)[0]
    effects = []
    for name, trait in traits.items():
        code = pd.factorize(trait)[0]
        table = np.bincount(code * (arm.max() + 1) + arm, minlength=(code.max() + 1) * (arm.max() + 1)).reshape(
            -1, arm.max() + 1
        )
        if min(table.shape) > 1:
            # Each arm against the rest; an arm with a sliver of the traffic cannot bend the curve.
            for column in np.flatnonzero(table.sum(axis=0) >= min(0.02 * len(arm), 200)):
                pair = np.column_stack([table[:, column], table.sum(axis=1) - table[:, column]])
                distance = np.abs(np.subtract(*(pair / pair.sum(axis=0)).T)).sum() / 2
                common = pair.sum(axis=1) * pair.sum(axis=0).min() / pair.sum() >= 5
                if common.sum() > 1 and pair[common].sum(axis=0).all():
                    effects.append((distance, stats.chi2_contingency(pair[common]).pvalue, f"their mix by {name}"))
    return effects


def alike(log: ClickLog) -> Finding | None:
    """Randomised and ordinary impressions of the same period should be alike."""
    if "time" in log:
        times = log["time"][log.randomised]
        log = log.select((log["time"] >= times.min()) & (log["time"] <= times.max()))
    log = log.select(log["length"] > 1).sample(5 * SAMPLE_ROWS)
    if log.randomised.all() or not log.randomised.any():
        return None
    effects = _mix_differences(log, log.randomised, by_time=False)
    # A swap leaves most rows where they were, and those should be clicked as ordinary ones are.
    rows = log.all_rows()
    kind = log.columns["intervention"][rows.impression]
    ordinary, unmoved = (kind == Intervention.NONE, (kind == Intervention.SWAP) & (rows.position == rows.logged_rank))
    rate = np.bincount(rows.position, rows.click * ordinary) / np.maximum(np.bincount(rows.position, ordinary), 1)
    expected, seen = rate[rows.position[unmoved]].sum(), rows.click[unmoved].sum()
    if expected > 20:
        change = np.log((seen + 1) / (expected + 1))
        error = np.sqrt(2 / expected + 2 / max(rows.click[ordinary].sum(), 1))
        effects.append(
            (1 - np.exp(-abs(change)), 2 * stats.norm.sf(abs(change) / error), "the click rate of unmoved results")
        )
    return _finding(
        "traffic",
        effects,
        "Randomised and ordinary traffic have the same mix and click rate.",
        "Randomised and ordinary traffic differ in {}, so the curve may not hold for the rest.",
    )


def conversions_alike(log: ClickLog) -> Finding | None:
    """A click should convert about as often in randomised traffic as elsewhere, and under each ranker.

    Position does not explain a large gap. Sampling does, or an arm whose conversions were not recorded.
    """
    if not log.has_conversions:
        return None
    arms = {"randomised and ordinary traffic": log.randomised}
    if "ranker" in log.labels:
        arms["the busiest ranker and the others"] = log["segment:ranker"] == np.bincount(log["segment:ranker"]).argmax()
    effects = []
    for where, in_arm in arms.items():
        sides = [log.select(side).sample(5 * SAMPLE_ROWS).all_rows() for side in (in_arm, ~in_arm)]
        converted = np.array([rows.conversion.sum() for rows in sides])
        engaged = np.array([(rows.click | rows.conversion).sum() for rows in sides])
        if engaged.all() and converted.any():
            low, high = np.sort(converted / engaged)
            chance = stats.binomtest(int(converted[0]), int(converted.sum()), engaged[0] / engaged.sum()).pvalue
            effects.append((1 - low / high, chance, f"{where} ({low:.1%} against {high:.1%})"))
    return _finding(
        "conversion",
        effects,
        "Clicks convert at the same rate in every arm.",
        "The share of clicks that convert differs between {}. Check that every arm records its conversions, "
        "and that none was sampled by its outcome.",
    )


def same_traffic(log: ClickLog) -> Finding:
    """Harvesting needs the choice of ranker to be independent of query, device and time."""
    log = log.sample(5 * SAMPLE_ROWS)
    return _finding(
        "traffic",
        _mix_differences(log, log["segment:ranker"], by_time=True, skip="ranker"),
        "The rankers saw the same traffic.",
        "The rankers' traffic differs in {}. Harvesting needs a random split between them.",
    )


def stability(cells: Cells) -> Finding:
    """The share of a result's movement that happens within one ranker, where it may follow relevance."""

    def spread(group: Array) -> float:
        code = pd.factorize(group)[0]
        squares = cells.shown @ centred(np.log(cells.position.astype(float)), code, cells.shown) ** 2
        return float(squares / max(cells.shown.sum() - code.max() - 1, 1))

    share = min(spread(combine(cells.stratum, cells.cluster)) / max(spread(cells.stratum), 1e-12), 1.0)
    return _finding(
        "stability",
        [(share, float(share < 0.05), "")],
        "Results move between the rankers, and not within one.",
        "Results change place within one ranker, as under personalisation. Such moves follow relevance "
        "and make the curve too steep; randomise some traffic instead.",
    )


def only_clicked(log: ClickLog) -> bool:
    """Were impressions without a click dropped? So if none is here, and a twentieth should be."""
    none, one, two = np.bincount(log["clicks"], minlength=3)[:3]
    expected = one**2 / (2 * two + 1)  # Chao's estimate of an unseen count
    return bool(none == 0 and expected > max(20, 0.05 * log.impressions))


def selection(log: ClickLog) -> Finding:
    """Only shuffles survive the loss of unclicked impressions; this is the share that does not."""
    used = log["intervention"][log.randomised] if log.randomised.any() else log["intervention"]
    exposed = float((used != Intervention.SHUFFLE).mean()) * only_clicked(log)
    return _finding(
        "selection",
        [(exposed, float(exposed == 0), "")],
        "Dropped impressions do not affect this curve.",
        "Every impression has a click, so those without one seem to have been dropped. Only "
        "shuffles give the right curve from such a log; keep every impression.",
    )


def cascade(log: ClickLog) -> Finding | None:
    """If a click ends the visit, impressions hold fewer pairs of clicks than independence gives."""
    if only_clicked(log):
        return None  # dropping the unclicked impressions thins out the pairs too
    size = max(SAMPLE_CLICKS * len(log) // log.clicks, 1)
    log = log.sample(size, by="list").sample(4 * size)
    rows = log.all_rows()
    owner = pd.factorize(rows.impression)[0]
    # Impressions of one list are compared with each other where lists repeat, and by length if not.
    group = pd.factorize(log["list"])[0]
    if np.mean(np.bincount(group)[group] > 1) < 0.5:
        group = pd.factorize(log["length"])[0]
    seen, expected = _click_pairs(rows, owner, group)
    if expected < 20:
        return None
    shortfall = max(1 - seen / expected, 0.0)
    return _finding(
        "cascade",
        [(shortfall, stats.norm.sf(shortfall * np.sqrt(expected / 4)), "")],
        "Clicks within a list look independent, as the position-based model assumes.",
        "A click makes other clicks in the list rarer, as when people stop at the first good "
        "result. Examination then depends on the results above, and a curve corrects only part of it.",
    )


def _click_pairs(rows: Rows, owner: Array, group: Array) -> tuple[float, float]:
    """Pairs of clicks at different positions: within impressions, and expected from across them."""
    clicks, size = np.bincount(owner, rows.click), np.bincount(group)
    cell, keys = pd.factorize(group[owner] * 2**15 + rows.position)
    same_position = np.bincount(group[owner][first_of(cell, len(keys))], np.bincount(cell, rows.click) ** 2)
    within = np.bincount(group, clicks * (clicks - 1))
    across = np.bincount(group, clicks) ** 2 - same_position - within
    return within[size > 1].sum() / 2, (across / np.maximum(size - 1, 1)).sum() / 2


def identification(bias: Bias) -> Finding:
    error = float(np.sqrt(np.log(bias.draws.alpha[:, 0, 1:10]).var(axis=0).mean()))
    size = max(error, 1.0 - bias.measured[:10].mean())
    return _finding(
        "identification",
        [(size, float(size < 0.1), "")],
        "The log separates position from relevance.",
        "The log barely separates position from relevance: results seldom change place. The curve "
        "is weakly identified; randomise some traffic.",
    )


def drift(bias: Bias, previous: Bias) -> Finding | None:
    """The root-mean-square log change in the click-rate curve over the top 10 measured positions."""
    positions = np.intersect1d(bias.positions[bias.measured], previous.positions[previous.measured])[1:10]
    if not len(positions):
        return None
    now, then = (np.log(extend(curve.positions, curve.rate[0], positions)) for curve in (bias, previous))
    variance = 1e-12
    for curve in (bias, previous):
        alpha, beta = curve.at(np.append(curve.positions[0], positions), draws=True)
        average = np.maximum(curve.top_rate[0] - beta[:, 0, :1], 1e-9)
        variance = variance + np.log(alpha[:, 0] * average + beta[:, 0])[:, 1:].var(axis=0)
    chance = 2 * stats.norm.sf(np.abs(now - then) / np.sqrt(variance)).min() * len(positions)
    return _finding(
        "drift",
        [(float(np.sqrt(np.mean((now - then) ** 2))), chance, "")],
        "The curve agrees with the champion's.",
        "The curve has moved since the champion was trained. If the page changed, set window_days "
        "to cover only the new one, and promote once by hand.",
    )
