"""The cascade model: after each click, a share of people leave, and see nothing further down.

    P(click | the rows above) = attention x alpha x relevance

Attention is the chance that the person is still there. It starts at 1, and is 1 - leaving after a click. Passing over a
result that they would have clicked with the chance p makes it attention x (1 - p) / (1 - attention x p), by Bayes.
This is the dependent click model of Guo, Liu and Wang (WSDM 2009) with a position curve; for its use as a propensity,
see Vardasbi, de Rijke and Markov (SIGIR 2020).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # it loads `optimize`, which is slow, only when that is used

from ulter.arrays import TINY, Array, Salt, combine, uniform
from ulter.bias.bias import Bias
from ulter.bias.evidence import evidence_weights
from ulter.compilation import kernel
from ulter.logs.log import ClickLog, Rows

SAMPLE_ROWS = 300_000  # give `leaving` to about 0.01
MOST_LEAVING = 0.98  # so that no attention is 0
LEAST_LEAVING = 0.15  # with less, a curve by position does as well
HELD_OUT = 1 / 3
STANDARD_ERRORS = 3.0
# A result's relevance is taken half from its own clicks once it should have had this many.
PRIOR_CLICKS = 0.5
SWEEPS = 4
SURE = 0.98  # no predicted chance is higher, so that one surprise cannot decide a likelihood


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Cascade(Bias):
    """A click model in which the share `leaving` of people leave after each click."""

    click_model = "cascade"
    adapts = True

    leaving: float
    chance: Array  # by position, from 0: the click rate of those who are still there
    present: Array  # by position, from 0: the share of people who are still there

    @classmethod
    def measure(cls, log: ClickLog) -> dict[str, Array | float]:
        """Fit the share of leaving, and the click rate and the presence at each position."""
        clicks = Clicks.of(_sample(log))
        fit = best_fit(clicks)
        rows = clicks.rows
        shown = np.bincount(rows.position, clicks.weight * (1 - rows.unseen))
        there = np.bincount(rows.position, clicks.weight * clicks.attention(fit))
        clicked = np.bincount(rows.position, clicks.weight * rows.click)
        chance = np.minimum(clicked / np.maximum(there, TINY), SURE)
        return {
            "leaving": fit.leaving,
            "chance": chance,
            "present": (there + TINY) / (shown + TINY),
        }

    def attention(self, rows: Rows) -> Array:
        return still_there(
            rows.impression,
            rows.click,
            rows.unseen,
            self.chance.take(rows.position, mode="clip"),
            self.leaving,
        )

    def reach(self, positions: Array) -> Array:
        return self.present.take(positions, mode="clip")

    def worth_of_a_click(self, positions: Array) -> Array:
        """One more click is a gain only if no other result would have ended the visit, above it or below."""
        stays = 1 - self.leaving * self.chance.take(positions, mode="clip")
        return np.asarray(stays.prod() / stays)

    @property
    def habit(self) -> str:
        return f"People are taken to leave after {self.leaving:.0%} of clicks (the cascade model)."


@kernel()
def still_there(
    impression: Array, click: Array, unseen: Array, chance: Array, leaving: float
) -> Array:
    """The attention of each row. `chance` is that of a click there, for someone who has not left."""
    attention = np.zeros(len(click))
    there = 1.0
    for row in range(len(click)):
        if row and impression[row] != impression[row - 1]:
            there = 1.0
        if not unseen[row]:
            attention[row] = there
            if_passed_over = there * (1 - chance[row]) / (1 - there * chance[row])
            there = 1 - leaving if click[row] else if_passed_over
    return attention


class CascadeFit(NamedTuple):
    """The cascade model's parameters on a sample of clicks, and how badly they fit it."""

    leaving: float
    examination: Array  # by position
    relevance: Array  # by result
    misfit: float  # minus the log-likelihood, with each row left out of its own relevance


class Clicks(NamedTuple):
    """Rows to predict. A result's relevance is shrunk toward that of the others at its logged rank."""

    rows: Rows
    weight: Array
    result: Array  # a code from 0
    rank: Array  # by result

    @classmethod
    def of(cls, log: ClickLog) -> "Clicks":
        rows = log.rows()
        result = pd.factorize(log.candidates.result_keys(rows.candidate))[0]
        mean_rank = np.bincount(result, rows.logged_rank) / np.bincount(result)
        weight = evidence_weights(log)[rows.impression].astype(float)
        return cls(rows, weight, result, np.round(mean_rank).astype(np.intp))

    def where(self, keep: Array) -> "Clicks":
        rows = self.rows.where(keep)
        return Clicks(rows, self.weight[keep], self.result[keep], self.rank)

    def chance(self, fit: CascadeFit) -> Array:
        """The chance of a click on each row, for someone who has not left."""
        examination = fit.examination.take(self.rows.position, mode="clip")
        return np.minimum(examination * fit.relevance[self.result], SURE)

    def attention(self, fit: CascadeFit) -> Array:
        rows = self.rows
        return still_there(rows.impression, rows.click, rows.unseen, self.chance(fit), fit.leaving)

    def log_likelihood(self, chance: Array, leaving: float) -> Array:
        """Of each row's click, given the rows above it."""
        rows = self.rows
        predicted = still_there(rows.impression, rows.click, rows.unseen, chance, leaving) * chance
        chance_of_outcome = np.where(rows.click, predicted, 1 - predicted)
        return self.weight * np.log(chance_of_outcome + TINY)


def _sample(log: ClickLog) -> ClickLog:
    """Whole queries, so that results repeat. Not whole lists: whether one has a second page depends on its clicks."""
    return log.sample(SAMPLE_ROWS, by="query").sample(2 * SAMPLE_ROWS)


def fit_given(clicks: Clicks, leaving: float) -> CascadeFit:
    """Relevance and examination in turns, each as clicks over exposure."""
    rows = clicks.rows
    results = len(clicks.rank)
    hits = clicks.weight * rows.click
    position = rows.position
    own_hits = np.bincount(clicks.result, hits, results)
    mean = (hits.sum() + 0.5) / clicks.weight.sum()
    first_guess = np.maximum(np.arange(position.max() + 1), 1) ** -0.5
    fit = CascadeFit(leaving, first_guess, np.full(results, mean), misfit=np.inf)
    for _ in range(SWEEPS):
        there = clicks.weight * clicks.attention(fit)
        exposure = there * fit.examination[position]
        own_exposure = np.bincount(clicks.result, exposure, results)
        rank_hits = np.bincount(clicks.rank, own_hits) + 0.5
        rank_exposure = np.bincount(clicks.rank, own_exposure) + 0.5 / mean
        by_rank = rank_hits / rank_exposure

        strength = PRIOR_CLICKS / mean
        top = own_hits + strength * by_rank[clicks.rank]
        bottom = own_exposure + strength
        without_itself = (top[clicks.result] - hits) / (bottom[clicks.result] - exposure)

        position_hits = np.bincount(position, hits) + 0.5
        position_exposure = np.bincount(position, there * without_itself) + 1
        fit = CascadeFit(leaving, position_hits / position_exposure, top / bottom, misfit=np.inf)
    chance = np.minimum(fit.examination[position] * without_itself, SURE)
    return fit._replace(misfit=-float(clicks.log_likelihood(chance, leaving).sum()))


def best_fit(clicks: Clicks) -> CascadeFit:
    """The fit with the share of leaving that predicts the clicks best."""
    found = scipy.optimize.minimize_scalar(
        lambda leaving: fit_given(clicks, leaving).misfit,
        bounds=(0, MOST_LEAVING),
        options={"xatol": 0.01},
    )
    return fit_given(clicks, float(found.x))


def predicts_better(log: ClickLog) -> bool:
    """Whether it clearly beats the position model on held-out impressions. The simpler one wins a tie."""
    sample = _sample(log)
    clicks = Clicks.of(sample)
    draw = uniform(combine(sample["key"], Salt.CLICK_MODEL))
    is_held = draw[clicks.rows.impression] < HELD_OUT
    if is_held.all() or not is_held.any():
        return False
    fitted = clicks.where(~is_held)
    held = clicks.where(is_held)
    cascade = best_fit(fitted)
    position = fit_given(fitted, 0.0)
    ours = held.log_likelihood(held.chance(cascade), cascade.leaving)
    theirs = held.log_likelihood(held.chance(position), position.leaving)
    gain = np.bincount(pd.factorize(held.rows.impression)[0], ours - theirs)
    is_clear = gain.sum() > STANDARD_ERRORS * gain.std() * np.sqrt(len(gain))
    return bool(cascade.leaving >= LEAST_LEAVING and is_clear)
