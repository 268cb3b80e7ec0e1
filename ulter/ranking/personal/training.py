"""Learn which personal signals help, on top of a context form that is already trained.

The prior pools the rows of many visitors, so this is a second stage, fitted on single pages. It reads a bounded sample
of the visitors who came back. A signal is kept only if weights from the earlier pages help on the later ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ulter import progress
from ulter.arrays import Array, Salt, centred, combine, uniform
from ulter.bias.evidence import evidence_scale
from ulter.bias.feedback import evidence_weight
from ulter.bias.label import CONVERSIONS, Label
from ulter.features.first_stage import with_first_stage
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.personal.choices import RIDGE, Choices
from ulter.ranking.personal.replay import VisitReader, knows_visitors, pages_of, replayed_inputs
from ulter.scoring import FIRST_STAGE, ResultEffects, StoredTastes, members, plain
from ulter.state.correction import RowOutcomes
from ulter.state.personal.inputs import BINS
from ulter.state.personal.tastes import PersonalSignal, Tastes
from ulter.state.personal.visits import visitors_and_sessions
from ulter.state.replay import replay, storable_queries
from ulter.state.signal import encoded
from ulter.state.state import State

MOST_CATEGORIES, MOST_NUMBERS = 16, 16  # that are tried: those that matter most to the model
MOST_VALUES = 12  # of one result, in a list of categories
SAMPLE_ROWS = 20_000  # that tell a number's bins, and how long a category's lists are
FEWEST_PAGES = 200  # with a click, of visitors who have been before
# A first look at so many pages, or rows if those are fewer, must show some sign of a taste, or the search ends there.
FIRST_LOOK_PAGES, FIRST_LOOK_ROWS, FIRST_LOOK_CHANCE = 3000, 100_000, 0.01
MOST_ROWS, MOST_CELLS = 1_000_000, 30_000_000
MOST_PAGES_OF_ONE = 200  # so that a few busy ids do not fill the sample
SPARE_SAMPLE = 4
LATER_SHARE = 0.3
SIGNAL_CHANCE = 0.02  # that a useless signal looks useful on the earlier pages
LEAST_Z = 2.5  # of the gain on the later pages
LEAST_GAIN = 0.002  # in log-likelihood for each click; less is not worth keeping anybody's history
LEAST_RELEVANCE = 0.1  # as a share of the mean
MEMORY_FOLDS = 3
MOST_APPEALS, FEWEST_SHOWINGS = 50_000, 3  # results whose appeal to everybody is stored


class Sample(NamedTuple):
    """The pages that the search learns from, the visitor and time of each, and the appeal of their results."""

    choices: Choices
    visitor: Array
    time: Array
    appeal: ResultEffects


def with_tastes(ranker: Ranker, log: ClickLog) -> Ranker:
    """The ranker as it is, unless the log that it was trained on shows that tastes help."""
    if not (ranker.context and ranker.context.state and knows_visitors(log)):
        return ranker
    tastes = TasteSearch(ranker, log.by_chance_alone).tastes()
    if tastes is None:
        return ranker
    return replace(ranker, context=replace(ranker.context, tastes=tastes))


@dataclass(frozen=True)
class TasteSearch:
    """The search for one ranker's tastes."""

    ranker: Ranker
    log: ClickLog

    def tastes(self) -> StoredTastes | None:
        if np.count_nonzero(self._is_telling) < FEWEST_PAGES:
            return None
        progress.say("looking for personal tastes")
        lengths = self.log["length"][self._is_telling]
        first_rows = min(int(FIRST_LOOK_PAGES * lengths.mean()), FIRST_LOOK_ROWS)
        sample = self._sample(first_rows)
        if sample is None or not _shows_any_sign(sample):
            return None
        if lengths.sum() > first_rows:
            sample = self._sample(min(MOST_ROWS, MOST_CELLS // self._tried.width)) or sample

        is_later = sample.time > np.quantile(sample.time, 1 - LATER_SHARE)
        if not is_later.any():
            return None
        signals = _helpful(self._tried.signals, sample, is_later)
        choices = sample.choices.of_columns(_columns(signals))
        if not signals or not _gains_later(choices, sample.visitor, is_later):
            return None
        return self._stored(signals, choices.fitted(), sample.appeal)

    @cached_property
    def _state(self) -> State:
        assert self.ranker.context and self.ranker.context.state
        return State.from_dict(self.ranker.context.state)

    @cached_property
    def _visitor(self) -> Array:
        return visitors_and_sessions(self.log.users, self.log.sessions)[0]

    @cached_property
    def _is_telling(self) -> Array:
        """The impressions whose visitor has been before, with a click, or an order if that is what the model is for."""
        visitor, distinct = pd.factorize(self._visitor)
        first_time = np.full(len(distinct), self.log["time"].max())
        np.minimum.at(first_time, visitor, self.log["time"])
        is_return = self.log["time"] > first_time[visitor]
        is_telling = (self._visitor > 0) & is_return & (self.log["clicks"] > 0)
        if not self.ranker.label.click:
            is_telling &= self.log.has_conversion
        return np.asarray(is_telling)

    @cached_property
    def _tried(self) -> Tastes:
        """With every feature that might matter, and no weights."""
        assert self.ranker.context
        candidates = self.log.candidates
        importance = self.ranker.context.importance
        used = [name for name in self.ranker.features if plain(name) != FIRST_STAGE]
        used.sort(key=lambda name: -importance.get(name, 0.0))
        sample = self.log.sample(SAMPLE_ROWS)
        frame = candidates.decode(candidates.features[sample.rows().candidate])

        categories: dict[str, int] = {}
        numbers: dict[str, list[float]] = {}
        for name in used:
            known = frame[name].dropna()
            if known.nunique() < 2:
                continue
            if name in candidates.levels and len(categories) < MOST_CATEGORIES:
                sizes = [len(members(word)) for word in known.unique()]
                categories[plain(name)] = int(np.clip(np.quantile(sizes, 0.98), 1, MOST_VALUES))
            elif name not in candidates.levels and len(numbers) < MOST_NUMBERS:
                shares = np.arange(1, BINS) / BINS
                numbers[plain(name)] = np.quantile(known, shares, method="lower").tolist()

        clicks, exposure = self._outcomes(sample, self.ranker.label)
        stored = StoredTastes(
            categories=categories,
            numbers=numbers,
            appeal=ResultEffects(keys="", offsets=""),
            weights={},
            level=self._state.signals[0].settings["level"],
            least=LEAST_RELEVANCE * max(float(clicks.sum() / exposure.sum()), 1e-9),
        )
        return Tastes(stored, self._state.correction.bias)

    @property
    def _counted(self) -> Label:
        """For a model of value, each order counts alike here. Their sizes would only add noise to a taste."""
        return CONVERSIONS if self.ranker.label.value else self.ranker.label

    def _outcomes(self, log: ClickLog, label: Label) -> tuple[Array, Array]:
        """The corrected clicks and the exposure of each row."""
        correction = replace(self._state.correction, label=label, position_errors=[])
        clicks, exposure = correction.clicks_and_exposure(
            RowOutcomes.of(log, log.rows(), correction)
        )
        weight = np.repeat(evidence_weight(log, None), log["length"])
        return weight * clicks, weight * exposure

    def _sampled_pages(self, rows: int) -> ClickLog:
        """Whole visitors' telling pages, with about so many rows."""
        telling = np.flatnonzero(self._is_telling)
        draw = combine(self._visitor[telling], Salt.TASTE_SAMPLE)
        # Sorting is slow, so first drop all but a few times as many visitors as are needed.
        is_near = uniform(draw) <= SPARE_SAMPLE * rows / self.log["length"][telling].sum()
        telling = telling[is_near]
        draw = draw[is_near]
        order = np.lexsort((self.log["key"][telling], draw))
        place_of_own = pd.Series(order).groupby(draw[order]).cumcount().to_numpy()
        telling = telling[order[place_of_own < MOST_PAGES_OF_ONE]]
        return self.log.select(telling[np.cumsum(self.log["length"][telling]) <= rows])

    def _sample(self, most_rows: int) -> Sample | None:
        """None if too few of its pages have the outcome that the model is trained for."""
        log = self._sampled_pages(most_rows)
        if log.impressions < FEWEST_PAGES:
            return None
        clicks, _ = self._outcomes(log, self._counted)
        has_label = np.bincount(np.repeat(np.arange(log.impressions), log["length"]), clicks) > 0
        if "query_id" in self.ranker.schema.needs and not self.ranker.refused:
            has_label &= log.queries > 0  # the others get the features-only form
        if np.count_nonzero(has_label) < FEWEST_PAGES:
            return None
        log = log.select(has_label)

        pages = pages_of(log)
        rows = log.rows()
        stored = self._tried.stored
        relevance = self._strangers_scores(log, pages["visitor"]) + stored["level"]
        log_relevance = np.log(np.maximum(relevance, stored["least"]))
        appeal = _appeal(
            log.candidates.doc[rows.candidate], centred(log_relevance, rows.impression)
        )

        tastes = Tastes(stored | {"appeal": appeal}, self._state.correction.bias)
        reader = VisitReader(log, tastes.fields, None)
        inputs = np.zeros((len(relevance), 1 + tastes.width), np.float32)
        inputs[:, 0] = log_relevance
        for results, own in replayed_inputs(
            tastes, self.log, pages, lambda results: reader.traits(rows.candidate[results])
        ):
            inputs[results, 1:] = own

        # Each page is one choice, so that those who click much of a page do not outweigh the rest.
        weight = 1 / log["clicks"]
        weight = weight * evidence_scale(weight, log["clicks"])
        clicks, exposure = self._outcomes(log, self._counted)
        clicks *= weight[rows.impression]
        choices = Choices(inputs, clicks, np.maximum(exposure, 1e-9), log["length"])
        return Sample(choices, pages["visitor"], pages["time"], appeal)

    @cached_property
    def _with_first_stage(self) -> ClickLog:
        return with_first_stage(self.log)

    @cached_property
    def _queries(self) -> Array:
        return storable_queries(self.log)

    def _strangers_scores(self, log: ClickLog, visitor: Array) -> Array:
        """For each row, with a memory that has none of its visitor's own clicks."""
        assert self.ranker.context and self.ranker.context.state
        scores = np.empty(len(log))
        fold = (uniform(combine(visitor, Salt.FOLDS)) * MEMORY_FOLDS).astype(int)
        for number in np.unique(fold):
            is_in_fold = fold == number
            state = State.from_dict(self.ranker.context.state)
            theirs = self.log.select(np.isin(self._visitor, visitor[is_in_fold]))
            replay(state, theirs, self._queries, take_back=True)
            part = self._with_first_stage.same_impressions_as(log.select(is_in_fold))
            part = part.by_logged_order()
            by_item = self.ranker.score_items(part, state=state)
            scores[np.repeat(is_in_fold, log["length"])] = by_item[part.rows().item]
        return scores

    def _stored(
        self, signals: list[PersonalSignal], fitted: Array, appeal: ResultEffects
    ) -> StoredTastes:
        """With only the features that these signals read."""
        tried = self._tried.stored
        read = {signal.feature for signal in signals}
        ends = np.cumsum([len(signal.columns) for signal in signals])
        by_signal = np.split(fitted[1:], ends[:-1])
        return StoredTastes(
            categories={name: size for name, size in tried["categories"].items() if name in read},
            numbers={name: edges for name, edges in tried["numbers"].items() if name in read},
            appeal=appeal,
            weights={own.name: part.tolist() for own, part in zip(signals, by_signal, strict=True)},
            level=tried["level"],
            least=tried["least"],
        )


def _appeal(doc: Array, log_relevance: Array) -> ResultEffects:
    """The shrunk mean for each of the results that are shown most, by the short hash that a history keeps."""
    docs, of_row, showings = np.unique(
        doc.astype(np.uint32), return_inverse=True, return_counts=True
    )
    means = np.bincount(of_row, log_relevance) / (showings + 1)
    kept = np.sort(np.argsort(-showings, kind="stable")[:MOST_APPEALS])
    kept = kept[showings[kept] >= FEWEST_SHOWINGS]
    return ResultEffects(keys=encoded(docs[kept], "<u8"), offsets=encoded(means[kept], "<f4"))


def _columns(signals: list[PersonalSignal]) -> list[int]:
    """Those of a sample's inputs that these signals have, after the relevance."""
    return [0, *(1 + column for signal in signals for column in signal.columns)]


def _without_tastes(choices: Choices) -> Array:
    """The likeliest weights that leave every personal input out."""
    weights = np.zeros(choices.inputs.shape[1])
    weights[0] = choices.of_columns([0]).fitted()[0]
    return weights


def _by_visitor(by_page: Array, visitor: Array) -> Array:
    """One visitor's pages go together, so doubts are measured between visitors."""
    return pd.DataFrame(by_page).groupby(visitor).sum().to_numpy()


def _shows_any_sign(sample: Sample) -> bool:
    """A score test of each input, with Bonferroni's correction."""
    by_page, curvature = sample.choices.slopes(_without_tastes(sample.choices))
    by_page -= np.outer(by_page[:, 0], curvature[0] / (curvature[0, 0] + RIDGE))
    sums = _by_visitor(by_page[:, 1:], sample.visitor)
    variance = np.maximum((sums**2).sum(axis=0), np.diag(curvature)[1:] / 2) + RIDGE
    z = sums.sum(axis=0) / np.sqrt(variance)
    return bool(np.abs(z).max() > stats.norm.isf(FIRST_LOOK_CHANCE / 2 / len(z)))


def _helpful(
    signals: list[PersonalSignal], sample: Sample, is_later: Array
) -> list[PersonalSignal]:
    """Take the signal that adds most on the earlier pages, keep it if it adds on the later ones too, and so on.

    The log-likelihood is taken to be quadratic, so that trying a signal needs no pass over the rows.
    """
    start = _without_tastes(sample.choices)
    earlier, later = (sample.choices.of_pages(own).slopes(start) for own in (~is_later, is_later))
    earlier_gradient = earlier.by_page.sum(axis=0)
    later_gradient = later.by_page.sum(axis=0)

    def gains(chosen: list[PersonalSignal]) -> Array:
        """On the earlier pages and on the later ones, with weights from the earlier ones."""
        columns = _columns(chosen)
        block = np.ix_(columns, columns)
        curvature = earlier.curvature[block] + RIDGE * np.eye(len(columns))
        step = np.linalg.solve(curvature, earlier_gradient[columns])
        later_gain = step @ later_gradient[columns] - step @ later.curvature[block] @ step / 2
        return np.array([step @ earlier_gradient[columns] / 2, later_gain])

    kept: list[PersonalSignal] = []
    waiting = list(signals)
    needed = {own: stats.chi2.isf(SIGNAL_CHANCE, len(own.columns)) / 2 for own in signals}
    while waiting:
        so_far = gains(kept)
        added = {signal: gains([*kept, signal]) - so_far for signal in waiting}
        waiting = [signal for signal in waiting if added[signal][0] > needed[signal]]
        waiting.sort(key=lambda signal: -added[signal][0])
        if waiting:
            best = waiting.pop(0)
            if added[best][1] > 0:
                kept.append(best)
    return kept


def _gains_later(choices: Choices, visitor: Array, is_later: Array) -> bool:
    """Whether weights from the earlier pages clearly help on the later ones."""
    earlier = choices.of_pages(~is_later)
    later = choices.of_pages(is_later)
    gain = later.log_likelihood(earlier.fitted()) - later.log_likelihood(_without_tastes(earlier))
    sums = _by_visitor(gain, visitor[is_later])
    error = sums.std() * np.sqrt(len(sums))
    return bool(gain.sum() > max(LEAST_Z * error, LEAST_GAIN * later.clicks.sum()))
