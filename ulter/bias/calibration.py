"""`calibrate`: choose an estimator, fit the curve, and run the checks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.bias import checks
from ulter.bias.bias import (
    GUESS,
    LEAST_PROPENSITY,
    Bias,
    Curves,
    Finding,
    click_model_named,
    extend,
)
from ulter.bias.cascade import Cascade, predicts_better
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
from ulter.bias.estimators.guess import guessed
from ulter.bias.estimators.joint import Regressed
from ulter.bias.estimators.trust import add_trust
from ulter.bias.evidence import click_excess, evidence_weights
from ulter.bias.label import Label
from ulter.bias.layouts import Layouts
from ulter.budget import CELL_BUDGET
from ulter.errors import CalibrationError, SettingsError, count_of
from ulter.logs.log import ClickLog
from ulter.sources.schema import Intervention, normalise

JOINT = "em"  # the setting's name for the joint fit of position and relevance
METHODS = ("auto", "randomized", "harvest", JOINT, GUESS)
FEWEST_CLICKS = 10  # with fewer, the curve would be the prior
REPEATED_SHARE = 0.1  # of the clicks; if fewer are on results that change place, features are the better evidence
REGRESSION_CELLS = CELL_BUDGET // 4  # rows x features; the joint fit holds 24 bytes for each
TAIL_DOUBT = 0.3  # the standard deviation of the power law's exponent beyond the measured positions
# See `Stratified`. One unclicked impression then moves a divisor by a twentieth at most.
DAMPING = 20
TOP_RATE_ROWS = 200_000  # give a click rate to about 1%
# A layout's top rate starts from the pooled one, as if from this many showings.
POOLED_EXPOSURE = 10
CHOICES = """The choices:
  1. Randomise a little traffic, and log `intervention` (swap or shuffle) and `original_position`.
     ulter.serving.intervene does both, and `ulter plan` says how much is needed.
  2. Split traffic between two rankers, and log `ranker` and `query_id` (method = "harvest").
  3. Estimate position and relevance jointly, on stronger assumptions (method = "em").
  4. Assume a curve (method = "assumed" in the settings, or ulter.Bias.assume).
  5. Guess the curve from the fall in clicks (method = "guess"). `ulter run` and `ulter.study` do so by themselves
     until a champion has a measured curve."""


class Choice(NamedTuple):
    """The estimator that the log supports, the reason to give users, and the sums that it will fit."""

    method: str
    reason: str
    cells: Cells | None  # None means a regression on features


class Evidence(NamedTuple):
    """What a curve is fitted to: the likelihood of all the traffic, and that of each layout's."""

    pooled: Likelihood
    of_layout: Callable[[int], Likelihood | None]  # None if that layout has no evidence
    positions: Array
    measured: Array  # for each of them, whether the evidence links it to the top


def calibrate(
    log: ClickLog,
    method: str = "auto",
    *,
    by: str | None = None,
    trust: bool = True,
    label: str = "click",
    previous: Bias | None = None,
    limits: Mapping[str, float] | None = None,
    click_model: str = "auto",
) -> Bias:
    """Measure how position affects clicks.

    Args:
        method: "randomized" uses swaps and shuffles, "harvest" the results that two rankers put in
            different places, and "em" estimates position and relevance jointly. "auto" takes the
            first of the first two that the log supports. "guess" needs nothing, and measures nothing.
        by: a layout column, such as "device", for a curve each.
        trust: measure trust bias where randomised traffic identifies it.
        label: what the curve will correct; any but "click" adds a check on conversions.
        previous: an earlier curve, to check for drift.
        limits: the effect size at which a check blocks promotion, by the check's name.
        click_model: "position", or "cascade" for people who leave after a click. "auto" takes the second only if
            it clearly predicts held-out clicks better.
    """
    method = normalise(method)
    if method == "randomised":
        method = "randomized"
    if method not in METHODS:
        raise SettingsError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    limits = limits or {}
    unknown = set(limits) - set(checks.LIMITS)
    if unknown:
        raise SettingsError(f"limits: {min(unknown)!r} is not one of {', '.join(checks.LIMITS)}.")

    counted = Label.named(label)
    layouts = Layouts.busiest(log, by)
    stopping = checks.cascade(log)
    habits, was_compared = _habits(log, normalise(click_model), method, stopping)
    choice = _choose(log, layouts, method, habits)
    bias = guessed(log) if choice.method == GUESS else _fit(log, choice, layouts, habits)
    findings = _findings(log, choice, bias, previous, counted)
    if stopping and not (was_compared or habits.varies_in(log)):
        findings.append(stopping)
    # Dropping the unclicked impressions flattens the top's response, just as trust bias does.
    if choice.method == "randomized" and trust and not checks.only_clicked(log):
        bias = add_trust(bias, log)
    limited = [replace(found, limit=limits.get(found.name, found.limit)) for found in findings]
    why = " That predicts held-out clicks best." if was_compared else ""
    return replace(bias, findings=limited, reason=f"{bias.reason} {bias.habit}{why}")


def _habits(log: ClickLog, name: str, method: str, stopping: Finding | None) -> tuple[Bias, bool]:
    """The click model with no curve yet, and whether it was chosen by comparing the two."""
    can_adapt = method not in (JOINT, GUESS)
    # Only a log with too few pairs of clicks is worth the time that the comparison takes.
    compares = name == "auto" and can_adapt and stopping is not None and stopping.significant
    if name == "auto":
        name = Cascade.click_model if compares and predicts_better(log) else Bias.click_model
    kind = click_model_named(name)
    if kind.adapts and not can_adapt:
        raise SettingsError(
            f'click_model = "{name}" needs randomised traffic or two rankers, not method = "{method}".'
        )
    fields = dict(vars(Bias.assume(eta=0)))
    fields.update(kind.measure(log))
    return kind(**fields), compares


def _findings(
    log: ClickLog, choice: Choice, bias: Bias, previous: Bias | None, label: Label
) -> list[Finding]:
    """Run the checks that bear on this estimator and label."""
    findings: list[Finding | None]
    if choice.method == "randomized":
        findings = [
            checks.randomness(log, Layouts(bias.by, bias.layouts)),
            checks.alike(log),
            checks.pinned(log),
        ]
    else:
        findings = [] if bias.assumed else [checks.identification(bias)]
    findings += [checks.padding(log), checks.selection(log)]
    if previous is not None and previous.click_model == bias.click_model:
        findings.append(checks.drift(bias, previous))
    if choice.method == "harvest" and choice.cells:
        findings += [checks.same_traffic(log), checks.stability(choice.cells)]
    if label.conversion or label.value:
        findings.append(checks.conversions_alike(log))
    return [found for found in findings if found]


def _choose(log: ClickLog, layouts: Layouts, method: str, habits: Bias) -> Choice:
    """The first estimator that `method` allows and the log supports. Failing that, an error says what it lacks."""
    lacks = [] if len(log.positions) > 1 else ["only one position"]
    if method == GUESS and not lacks:
        return Choice(GUESS, "", None)
    if method in ("auto", "randomized"):
        count = int(log.randomised.sum())
        cells = informative(randomised_cells(log, layouts, habits)) if count else None
        if cells and cells.clicks.sum() >= FEWEST_CLICKS:
            swaps = int((log["intervention"] == Intervention.SWAP).sum())
            reason = (
                f"Measured from randomised traffic ({swaps:,} swapped and {count - swaps:,} shuffled "
                "impressions), which assumes least."
            )
            return Choice("randomized", reason, cells)
        too_few = f", with fewer than {FEWEST_CLICKS} clicks on moved results" if count else ""
        lacks.append(count_of(count, "randomised impression") + too_few)
    if method in ("auto", "harvest"):
        rankers = len(np.unique(log.segment("ranker")[0])) if "ranker" in log.labels else 0
        cells = None
        if rankers > 1 and "query_id" in log:
            cells = informative(result_cells(log, layouts, habits, across_rankers=True))
        if cells and cells.clicks.sum() >= FEWEST_CLICKS:
            why = ", since the log has no usable randomised traffic" if lacks else ""
            reason = f"Harvested from results that {rankers} rankers put in different places{why}."
            return Choice("harvest", reason, cells)
        lacks.append("no two rankers that show the same query's results in different places")
    if method == JOINT and len(log.positions) > 1:
        cells = informative(result_cells(log, layouts, habits, across_rankers=False))
        clicks = evidence_weights(log) @ log["clicks"]
        needed = REPEATED_SHARE * clicks if log.feature_names else 0
        repeated = cells.clicks.sum() >= max(FEWEST_CLICKS, needed)
        if repeated or log.feature_names:
            source = "for each query and result" if repeated else "regressed on the features"
            return Choice(
                JOINT,
                f"Estimated jointly with relevance {source}, as asked.",
                cells if repeated else None,
            )
        lacks.append(
            "no result that changes place, and no features to tell relevance from position"
        )
    raise CalibrationError(
        f"{log.name}: there is nothing to measure position bias from. Its {log.impressions:,} "
        f"impressions ({log.period}) have {', and '.join(lacks)}. {CHOICES}"
    )


def _stratified(log: ClickLog, cells: Cells, damping: float = 0.0) -> Evidence:
    """The evidence of results that were shown at several positions."""
    positions = np.unique(knot(log.positions))
    positions = positions[positions <= cells.position.max()]

    def of_layout(layout: int) -> Likelihood | None:
        mine = cells.layout == layout
        return Stratified(cells.where(mine), positions, damping) if mine.any() else None

    pooled = Stratified(cells, positions, damping)
    return Evidence(pooled, of_layout, positions, pooled.connected())


def _regressed(log: ClickLog, layouts: Layouts) -> Evidence:
    """The evidence of a joint fit, in which the features account for relevance."""
    positions = np.unique(knot(log.positions))
    sample = log.sample(REGRESSION_CELLS // len(log.feature_names))

    def of_layout(layout: int) -> Likelihood | None:
        mine = sample.select(layouts.of(sample) == layout)
        return Regressed(mine, positions) if mine.clicks else None

    pooled = Regressed(sample, positions)
    measured = np.bincount(pooled.slot, minlength=len(positions)) > 0
    return Evidence(pooled, of_layout, positions, measured)


def _fit(log: ClickLog, choice: Choice, layouts: Layouts, habits: Bias) -> Bias:
    """The curve of each layout, with no trust bias and no findings yet."""
    if choice.cells is None:
        evidence = _regressed(log, layouts)
    elif choice.method == "randomized":
        evidence = _stratified(log, choice.cells)
    else:  # a stratum is one result, and may be small
        damping = DAMPING * (click_excess(log) - 1)
        evidence = _stratified(log, clustered_by_stratum(choice.cells), damping)
    positions = np.unique(knot(log.positions))
    rate, draws = _rates(evidence, positions, len(layouts.names))
    measured = np.isin(positions, evidence.positions[evidence.measured])
    bias = replace(
        habits,
        method=choice.method,
        reason=f"{choice.reason} It connects positions {_spans(positions[measured])}.",
        positions=positions,
        alpha=rate,
        beta=0 * rate,
        rate=rate,
        top_rate=np.zeros(len(rate)),
        draws=Curves(draws, 0 * draws),
        measured=measured,
        by=layouts.by,
        layouts=list(layouts.names),
    )
    traffic = log.select(log.randomised) if log.randomised.any() else log
    return replace(bias, top_rate=top_rates(traffic, bias))


def _rates(evidence: Evidence, positions: Array, layouts: int) -> tuple[Array, Array]:
    """Relative click rates (layouts, positions), and their draws (DRAWS, layouts, positions)."""
    fits = [fit_curve(evidence.pooled, evidence.positions)]
    for layout in range(1, layouts):
        own = evidence.of_layout(layout)
        fits.append(fit_curve(own, evidence.positions, fits[0]) if own else fits[0])
    fitted_rate = np.exp([fit.theta for fit in fits])
    rate = extend(evidence.positions, fitted_rate, positions)
    log_draws = [fit.draws(seed) for seed, fit in enumerate(fits)]
    draws = extend(evidence.positions, np.exp(np.stack(log_draws, axis=1)), positions)

    # Past the last measured position, the curve's slope is in doubt too.
    beyond = np.log(np.maximum(positions / evidence.positions[-1], 1))
    rng = np.random.default_rng(layouts)
    slope_error = TAIL_DOUBT * rng.standard_normal((DRAWS, 1, 1))
    draws *= np.exp(slope_error * beyond)
    return np.maximum(rate, LEAST_PROPENSITY), np.maximum(draws, LEAST_PROPENSITY)


def top_rates(log: ClickLog, bias: Bias) -> Array:
    """By layout, the click rate that the log's average result would have at the top: clicks / sum of rate."""
    log = log.sample(TOP_RATE_ROWS)
    tally = bias.tally(log, evidence_weights(log))
    every_position = np.arange(log.positions[-1] + 1)
    rate = extend(bias.positions, bias.rate, every_position)
    exposure = tally.shown * tally.at(rate)
    pooled = (tally.click.sum() + 0.5) / exposure.sum()  # half a click, so that it is never 0
    clicks = np.bincount(tally.layout, tally.click, len(bias.rate))
    exposure = np.bincount(tally.layout, exposure, len(bias.rate))
    return (clicks + POOLED_EXPOSURE * pooled) / (exposure + POOLED_EXPOSURE)


def _spans(positions: Array) -> str:
    """Positions in words, such as "1 to 4, 7"."""
    is_gap = (np.diff(positions) > 1) & (positions[1:] <= EXACT_POSITIONS)
    runs = np.split(positions, np.flatnonzero(is_gap) + 1)
    return ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
