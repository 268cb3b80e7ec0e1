"""`compare`: is the challenger better than the champion, beyond reasonable doubt?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, offsets_of
from ulter.bias.bias import Bias, Curves
from ulter.bias.calibration import top_rates
from ulter.bias.feedback import conversion_share
from ulter.errors import DataError, SettingsError
from ulter.evaluation.verdict import Estimate, Outcome, Verdict
from ulter.evaluation.window import Weighed, Window
from ulter.logs.log import ClickLog
from ulter.logs.schema import Intervention
from ulter.ranks import discounts, value_of_rank

TAIL = 0.025
FEWEST_IMPRESSIONS = 20
MOST_SEGMENTS = 20
POOL_QUERIES = 2000
BENDS = {"flatter": 0.8, "steeper": 1.25}  # powers of the curve
ASSUMED_BENDS = {"flatter": 0.5, "steeper": 1.5}


def compare(
    challenger: Any,
    champion: Any,
    log: ClickLog,
    bias: Bias | None,
    *,
    k: int = 10,
    margin: float = 0.0,
    min_effective_clicks: float = 100,
    segments: Sequence[str] | None = None,
    label: str | None = None,
    conversion_weight: float = 0.5,
    attempt: int = 1,
) -> Verdict:
    """Judge two rankers on the part of `log` that is later than anything either has seen.

    Args:
        challenger, champion: anything with predict(frame); None is the logged order.
        bias: None means that there is no curve, and then nothing is promoted.
        margin: the lift in DCG@k that the interval's lower end must clear.
        segments: columns in which a clear loss for one value blocks; device by default.
        label: click, conversion or mixed; by default, what the challenger was trained on.
        attempt: how many challengers this window has judged, this one included. Attempt n > 1 may
            be wrong with chance 2.5% / (n (n - 1)), so all of them together stay under 5%.
    """
    if k < 1 or margin < 0 or attempt < 1:
        raise SettingsError("k and attempt must be at least 1, and margin cannot be negative.")
    conversions = conversion_share(label, conversion_weight) if label else getattr(challenger, "conversions", 0.0)
    models = {"champion": champion, "challenger": challenger}
    log, notes = _fair_window(log, models)
    if log.impressions < FEWEST_IMPRESSIONS:
        reason = f"Only {log.impressions} impressions can judge these rankers, and {FEWEST_IMPRESSIONS} are needed."
        return Verdict("not enough evidence", False, [reason, *notes], k=k, impressions=log.impressions)

    log = log.by_logged_order()
    curve = Bias.assume(eta=0) if bias is None else bias
    tail = TAIL / max(attempt * (attempt - 1), 1)
    window = Window(log, conversions)
    scores = [_scores(role, model, log) for role, model in models.items()]
    gains = [window.placed(score, discounts(window.longest, k)) for score in scores]
    main = window.weigh(gains[0], gains[1], curve)
    headline = _estimate(f"DCG@{k}", main, tail)
    verdict = Verdict(
        "not enough evidence",
        False,
        notes,
        headline.lift,
        headline.low,
        headline.high,
        k=k,
        confidence=1 - 2 * tail,
        impressions=log.impressions,
        effective_clicks=window.effective_clicks(curve),
        depth=window.depth,
        unjudged={role: _unjudged(model, window, k) for role, model in models.items()},
        metrics=[headline, *_other_metrics(window, main, scores, gains, curve, k, tail)],
        segments=_by_segment(window, scores, curve, segments, k),
        curves=_under_other_curves(window, gains, curve, tail) if bias else [],
    )
    return _decide(
        verdict, main, bias, margin, min_effective_clicks, "the logged order" if champion is None else "the champion"
    )


def _fair_window(log: ClickLog, models: dict[str, Any]) -> tuple[ClickLog, list[str]]:
    notes = []
    for role, model in models.items():
        if (seen := getattr(model, "seen", None)) and not (later := seen.beyond(log)).all():
            notes.append(f"{(~later).sum():,} impressions were left out, as the {role} was trained on data as recent.")
            log = log.select(later)
    if any(model is None for model in models.values()) and not (ordered := log.order_is_logged).all():
        if np.isin(log.columns["intervention"], (Intervention.SWAP, Intervention.SHUFFLE)).all():
            notes.append("The whole log is randomised, so the logged order is a random one.")
        else:
            notes.append(
                f"{(~ordered).sum():,} shuffled impressions were left out, as they do not record the ranker's order."
            )
            log = log.select(ordered)
    return log, notes


def _scores(role: str, model: Any, log: ClickLog) -> Array | None:
    """A score for each of the log's items."""
    if model is None:
        return None
    candidates, of_item = np.unique(log.items.candidate, return_inverse=True)
    try:
        if hasattr(model, "score_candidates"):
            scores = model.score_candidates(log.candidates, candidates)
        else:
            # scikit-learn and its kin want exactly the columns that they were fitted on, in that order.
            frame = log.candidates.frame(candidates)
            scores = np.asarray(model.predict(frame[list(getattr(model, "feature_names_in_", frame))]), float).ravel()
    except (ValueError, KeyError) as error:
        cause = f"It needs the feature {error}, which the log does not have." if isinstance(error, KeyError) else error
        raise DataError(f"The {role} cannot be judged. {cause} Restore the feature, or promote by hand.") from error
    if len(scores) != len(candidates) or not np.isfinite(scores).all():
        raise DataError(f"The {role} must give one finite score for each of the {len(candidates):,} rows.")
    return scores[of_item]


def _estimate(name: str, weighed: Weighed, tail: float, unit: float = 1.0, *, binding: bool = False) -> Estimate:
    low, high = weighed.lift.interval(tail)
    return Estimate(name, weighed.champion / unit, weighed.challenger / unit, low / unit, high / unit, binding)


def _other_metrics(
    window: Window, main: Weighed, scores: list[Any], gains: list[Array], bias: Bias, k: int, tail: float
) -> list[Estimate]:
    def weigh(by_rank: Array) -> Weighed:
        return window.weigh(window.placed(scores[0], by_rank), window.placed(scores[1], by_rank), bias)

    ranks = np.arange(1.0, window.longest + 1)
    slots = window.log.positions[: int(window.log["length"].max())][: len(ranks)]
    mean_rank, clicks = (weigh(ranks), weigh(np.pad(bias.at(slots).alpha[0], (0, len(ranks) - len(slots)))))
    trusted = float(np.cumsum(bias.at(slots).beta[0])[window.log["length"] - 1].mean()) * (1 - window.conversions)
    robust = window.weigh(gains[0], gains[1], bias, doubly_robust=True)
    inverse = bias
    if bias.trust == "measured":
        inverse = replace(bias, alpha=bias.rate, beta=0 * bias.beta, draws=Curves(bias.rate[None], 0 * bias.beta[None]))
    ips = main if inverse is bias else window.weigh(gains[0], gains[1], inverse)
    return [
        _estimate(f"DCG@{k}, doubly robust", robust, tail),
        _estimate(f"DCG@{k}, IPS", ips, tail),
        _estimate(f"DCG@{k}, self-normalised IPS", ips, tail, max(ips.relevance, 1e-12)),
        _estimate("Mean rank of relevant results", mean_rank, tail, max(mean_rank.relevance, 1e-12)),
        _estimate(
            "Expected clicks",
            clicks._replace(champion=clicks.champion + trusted, challenger=clicks.challenger + trusted),
            tail,
        ),
    ]


def _by_segment(window: Window, scores: list[Any], bias: Bias, columns: Sequence[str] | None, k: int) -> list[Estimate]:
    log, groups = window.log, []
    for column in [name for name in ["device"] if name in log.labels] if columns is None else columns:
        codes, names = log.segment(column)
        sizes = np.bincount(codes[log.chosen])
        largest = np.argsort(-sizes, kind="stable")[:MOST_SEGMENTS]
        groups += [
            (column, names[code], codes[log.chosen] == code)
            for code in largest
            if FEWEST_IMPRESSIONS <= sizes[code] < log.impressions
        ]
    estimates = []
    for column, name, members in groups:
        part = Window(log.select(members), window.conversions, window.depth)
        mine = window.items.slot[np.flatnonzero(np.diff(part.items.slot, prepend=-1))]
        champion, challenger = (
            part.placed(score if score is None else score[mine], discounts(part.longest, k)) for score in scores
        )
        weighed = part.weigh(champion, challenger, bias)
        estimates.append(_estimate(f"{column} = {name or '(missing)'}", weighed, TAIL / len(groups), binding=True))
    return estimates


def _under_other_curves(window: Window, gains: list[Array], bias: Bias, tail: float) -> list[Estimate]:
    log, unsure = window.log, bias.trust == "unmeasured"
    bends = ASSUMED_BENDS if bias.method in ("assumed", "em") else BENDS
    curves = [(f"{name} curve (to the power {power:g})", bias.bent(power), unsure) for name, power in bends.items()]
    if bias.trust != "measured":
        layout = np.zeros(len(log.columns["key"]), np.int32)
        layout[log.chosen] = bias.layout_of(log)
        curves.append(
            ("strongest trust bias that the log leaves open", bias.most_trusting(top_rates(log, bias, layout)), True)
        )
    return [
        _estimate(name, window.weigh(gains[0], gains[1], curve), tail, binding=binding)
        for name, curve, binding in curves
    ]


def _unjudged(model: Any, window: Window, k: int) -> float | None:
    """The share of the model's top k, among all known results of a query, that the window never judged."""
    log = window.log
    judged = np.diff(window.offsets)[window.impression_list]
    everything_shown = log["candidate_count"].any() and (log["candidate_count"] <= judged).all()
    if everything_shown or (model is None and window.depth >= k):
        return 0.0
    if "query_id" not in log or not (model is None or hasattr(model, "score_features")):
        return None
    traffic = pd.Series(log["query_id"]).value_counts().sort_index().iloc[:POOL_QUERIES]
    if (pool := log.candidates.pool(traffic.index.to_numpy())) is None or not len(pool[0]):
        return None
    query, result, features = pool
    queries, sizes = np.unique(query, return_counts=True)
    known = np.isin(result, log.candidates.result_keys(window.items.candidate[window.judged]))
    scores = known.astype(float) if model is None else model.score_features(log.candidates, features)
    in_top = value_of_rank(scores, offsets_of(sizes), 1.0 * (np.arange(sizes.max()) < k)) * np.repeat(
        traffic[queries].to_numpy(), sizes
    )
    return float(in_top[~known].sum() / in_top.sum())


def _decide(
    verdict: Verdict, main: Weighed, bias: Bias | None, margin: float, least_clicks: float, rival: str
) -> Verdict:
    lift = (
        f"DCG@{verdict.k} changes by {verdict.lift:+.4f} against {rival} ({verdict.confidence:.3%} interval "
        f"{verdict.low:+.4f} to {verdict.high:+.4f}), on {verdict.impressions:,} later impressions."
    ).replace(".000%", "%")
    losses = [estimate for estimate in verdict.segments if estimate.high < 0]
    frail = [estimate for estimate in verdict.curves if estimate.binding and estimate.low <= margin]
    outcome: Outcome = "not enough evidence"
    more = None
    if bias is None:
        why = (
            "The gate has no measured curve to judge by: this figure rests on raw clicks, which favour "
            "the logged order. Promote by hand, or after a live test."
        )
    elif verdict.effective_clicks < least_clicks:
        more = least_clicks / max(verdict.effective_clicks, 1)
        why = f"The window holds {verdict.effective_clicks:.0f} effective clicks, and {least_clicks:g} are needed."
    elif verdict.high < 0:
        outcome, why = "worse", f"The challenger is worse than {rival}."
    elif losses:
        outcome, why = ("worse", f"The challenger clearly loses where {losses[0].name} ({losses[0].lift:+.4f}).")
    elif verdict.low <= margin:
        more = _traffic_to_settle(main, margin, (1 - verdict.confidence) / 2)
        why = f"The interval does not clear the margin of {margin:g}."
        if more is None:
            why += (
                " The difference is so small, or so dependent on the curve, that no likely amount of "
                "traffic would settle it."
            )
    elif frail:
        why = (
            f"The lift does not survive the {frail[0].name}, where it is {frail[0].lift:+.4f} ({frail[0].low:+.4f} to "
            f"{frail[0].high:+.4f}). More randomised traffic would narrow the range of curves."
        )
    else:
        outcome, why = ("better", f"The challenger is better than {rival}, when it reranks the top {verdict.depth}.")
    if more:
        times, impressions = (float(f"{figure:.2g}") for figure in (more, more * verdict.impressions))
        why += f" About {times:g} times the traffic ({impressions:,.0f} impressions) would settle it."
    doubts = [f"A check on the curve blocks promotion: {finding}" for finding in (bias.blocking if bias else [])]
    if doubts and outcome == "better":
        outcome, why = "not enough evidence", "The lift is clear only if the curve is right."
    if bias and bias.assumed:
        doubts.append(bias.reason)
    return replace(
        verdict,
        outcome=outcome,
        promote=outcome == "better",
        reasons=[why, lift, *doubts, *verdict.reasons],
        more_traffic=more,
    )


def _traffic_to_settle(main: Weighed, margin: float, tail: float) -> float | None:
    """The growth in traffic, randomised included, that gives four chances in five of a clear answer."""
    distance = abs(main.lift.value - margin)
    doubt = np.hypot(main.lift.error, main.lift.shifts.std()) * (stats.norm.isf(tail) + stats.norm.ppf(0.8))
    return float(max(doubt / distance, 1.1) ** 2) if distance * 30 > doubt else None
