"""`calibrate`: choose an estimator, fit the curve, and run the checks."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ulter.arrays import Array
from ulter.bias import checks
from ulter.bias.bias import LEAST_PROPENSITY, POOLED, Bias, Curves, extend
from ulter.bias.cells import (
    EXACT_POSITIONS,
    Cells,
    clustered_by_stratum,
    informative,
    knot,
    randomised_cells,
    result_cells,
)
from ulter.bias.estimators.curve import DRAWS, Likelihood, Stratified, fit_curve
from ulter.bias.estimators.regression import Regressed
from ulter.bias.estimators.trust import add_trust
from ulter.bias.label import Label
from ulter.errors import CalibrationError, SettingsError, count_of
from ulter.logs.log import ClickLog
from ulter.sources.schema import Intervention, normalise

METHODS = ("auto", "randomized", "harvest", "em")
FEWEST_CLICKS = 10
MOST_LAYOUTS = 50
REGRESSION_CELLS = 10_000_000
TAIL_DOUBT = 0.3  # the standard deviation of the power law's exponent beyond the measured positions
CHOICES = """The choices:
  1. Randomise a little traffic, and log `intervention` (swap or shuffle) and `original_position`.
     ulter.serving.intervene does both, and `ulter plan` says how much is needed.
  2. Split traffic between two rankers, and log `ranker` and `query_id` (method = "harvest").
  3. Estimate position and relevance jointly, on stronger assumptions (method = "em").
  4. Assume a curve (method = "assumed" in the settings, or ulter.Bias.assume).
  5. Train with position as a feature and promote by hand (learner = "position")."""

# A likelihood for one layout, or for all of them given None; None if that layout has no evidence.
Evidence = Callable[[int | None], Likelihood | None]


def calibrate(
    log: ClickLog,
    method: str = "auto",
    *,
    by: str | None = None,
    trust: bool = True,
    label: str = "click",
    previous: Bias | None = None,
    limits: Mapping[str, float] | None = None,
) -> Bias:
    """Measure how position affects clicks.

    Args:
        method: "randomized" uses swaps and shuffles, "harvest" the results that two rankers put in
            different places, and "em" estimates position and relevance jointly. "auto" takes the
            first of the first two that the log supports.
        by: a layout column, such as "device", for a curve each.
        trust: measure trust bias where randomised traffic identifies it.
        label: what the curve will correct; "conversion" and "mixed" add a check on conversions.
        previous: an earlier curve, to check for drift.
        limits: the effect size at which a check blocks promotion, by the check's name.
    """
    method = {"randomised": "randomized"}.get(normalise(method), normalise(method))
    if method not in METHODS:
        raise SettingsError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if unknown := set(limits or ()) - set(checks.LIMITS):
        raise SettingsError(f"limits: {min(unknown)!r} is not one of {', '.join(checks.LIMITS)}.")
    layout, layouts = _layouts(log, by)
    method, reason, cells = _choose(log, layout, method)
    evidence, positions, measured = (
        _regression(log, layout)
        if cells is None
        else _stratified(log, cells if method == "randomized" else clustered_by_stratum(cells))
    )
    bias = _fit(log, evidence, positions, measured, layout, len(layouts))
    linked = _spans(bias.positions[bias.measured])
    bias = replace(
        bias,
        method=method,
        reason=f"{reason} It connects positions {linked}.",
        by=by and normalise(by),
        layouts=layouts,
    )

    findings = [checks.cascade(log), checks.selection(log), previous and checks.drift(bias, previous)]
    if method == "randomized":
        findings = [checks.randomness(log, layout), checks.alike(log), *findings]
        # Dropping the unclicked impressions flattens the top's response, just as trust bias does.
        if trust and not checks.only_clicked(log):
            bias = add_trust(bias, log, layout)
    else:
        findings = [checks.identification(bias), *findings]
        findings += [checks.same_traffic(log), checks.stability(cells)] if method == "harvest" and cells else []
    if Label.named(label).conversion:
        findings.append(checks.conversions_alike(log))
    limited = [replace(found, limit=(limits or {}).get(found.name, found.limit)) for found in findings if found]
    return replace(bias, findings=limited)


def _layouts(log: ClickLog, by: str | None) -> tuple[Array, list[str]]:
    """A row of the bias for every impression that was read. Rare and missing layouts stay pooled."""
    codes, names = log.segment(by)
    traffic = np.bincount(codes[log.chosen], minlength=len(names)) * (np.array(names) != "")
    own = np.sort(np.argsort(-traffic, kind="stable")[: min(np.count_nonzero(traffic), MOST_LAYOUTS)])
    rows = np.zeros(len(names), np.int32)
    rows[own] = np.arange(1, len(own) + 1)
    return rows[codes], [POOLED, *(names[code] for code in own)]


def _choose(log: ClickLog, layout: Array, method: str) -> tuple[str, str, Cells | None]:
    """The method, why, and its cells; no cells means a regression on features."""
    lacks = [] if len(log.positions) > 1 else ["only one position"]
    if method in ("auto", "randomized"):
        count = int(log.randomised.sum())
        cells = informative(randomised_cells(log, layout)) if count else None
        if cells and cells.clicks.sum() >= FEWEST_CLICKS:
            swaps = int((log["intervention"] == Intervention.SWAP).sum())
            reason = (
                f"Measured from randomised traffic ({swaps:,} swapped and {count - swaps:,} shuffled "
                "impressions), which assumes least."
            )
            return "randomized", reason, cells
        lacks.append(
            f"{count_of(count, 'randomised impression')}"
            + (f", with fewer than {FEWEST_CLICKS} clicks on moved results" if count else "")
        )
    if method in ("auto", "harvest"):
        rankers = len(np.unique(log["segment:ranker"])) if "ranker" in log.labels else 0
        cells = (
            informative(result_cells(log, layout, across_rankers=True)) if rankers > 1 and "query_id" in log else None
        )
        if cells and cells.clicks.sum() >= FEWEST_CLICKS:
            why = ", since the log has no usable randomised traffic" if lacks else ""
            return ("harvest", f"Harvested from results that {rankers} rankers put in different places{why}.", cells)
        lacks.append("no two rankers that show the same query's results in different places")
    if method == "em" and len(log.positions) > 1:
        cells = informative(result_cells(log, layout, across_rankers=False))
        repeated = cells.clicks.sum() >= max(FEWEST_CLICKS, 0.1 * log.clicks * bool(log.feature_names))
        if repeated or log.feature_names:
            source = "for each query and result" if repeated else "regressed on the features"
            return ("em", f"Estimated jointly with relevance {source}, as asked.", cells if repeated else None)
        lacks.append("no result that changes place, and no features to tell relevance from position")
    raise CalibrationError(
        f"{log.name}: there is nothing to measure position bias from. Its {log.impressions:,} "
        f"impressions ({log.period}) have {', and '.join(lacks)}. {CHOICES}"
    )


def _stratified(log: ClickLog, cells: Cells) -> tuple[Evidence, Array, Array]:
    positions = np.unique(knot(log.positions))
    positions = positions[positions <= cells.position.max()]
    pooled = Stratified(cells, positions)

    def evidence(layout: int | None) -> Likelihood | None:
        if layout is None:
            return pooled
        mine = cells.layout == layout
        return Stratified(cells.where(mine), positions) if mine.any() else None

    return evidence, positions, pooled.connected()


def _regression(log: ClickLog, layout: Array) -> tuple[Evidence, Array, Array]:
    rows = log.sample(REGRESSION_CELLS // len(log.feature_names)).all_rows()
    positions = np.unique(knot(log.positions))

    def evidence(code: int | None) -> Likelihood | None:
        mine = rows if code is None else rows.where(layout[rows.impression] == code)
        return Regressed(log, mine, positions) if mine.click.any() else None

    return evidence, positions, np.isin(positions, knot(rows.position))


def _fit(log: ClickLog, evidence: Evidence, positions: Array, measured: Array, layout: Array, layouts: int) -> Bias:
    everything = evidence(None)
    assert everything is not None
    fits = [fit_curve(everything, positions)]
    for code in range(1, layouts):
        own = evidence(code)
        fits.append(fit_curve(own, positions, fits[0]) if own else fits[0])
    every = np.unique(knot(log.positions))
    rate = extend(positions, np.exp([fit.theta for fit in fits]), every)
    draws = extend(positions, np.exp(np.stack([fit.draws(seed) for seed, fit in enumerate(fits)], axis=1)), every)
    beyond = np.log(np.maximum(every / positions[-1], 1))
    draws *= np.exp(TAIL_DOUBT * np.random.default_rng(layouts).standard_normal((DRAWS, 1, 1)) * beyond)
    rate, draws = np.maximum(rate, LEAST_PROPENSITY), np.maximum(draws, LEAST_PROPENSITY)
    bias = Bias(
        "",
        "",
        every,
        rate,
        0 * rate,
        rate,
        np.zeros(layouts),
        Curves(draws, 0 * draws),
        np.isin(every, positions[measured]),
    )
    return replace(bias, top_rate=top_rates(log.select(log.randomised) if log.randomised.any() else log, bias, layout))


def top_rates(log: ClickLog, bias: Bias, layout: Array) -> Array:
    """By layout, the click rate that the log's average result would have at the top."""
    rows = log.sample(200_000).all_rows()
    code = layout[rows.impression]
    exposure = extend(bias.positions, bias.rate, np.arange(log.positions[-1] + 1))[code, rows.position]
    pooled = (rows.click.sum() + 0.5) / exposure.sum()
    size = len(bias.rate)
    return (np.bincount(code, rows.click, size) + 10 * pooled) / (np.bincount(code, exposure, size) + 10)


def _spans(positions: Array) -> str:
    runs = np.split(positions, np.flatnonzero((np.diff(positions) > 1) & (positions[1:] <= EXACT_POSITIONS)) + 1)
    return ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
