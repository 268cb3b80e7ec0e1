"""Find searches that were faked for one result: a fresh id searches, clicks that result alone, and leaves.

No one such page looks odd. Together they give the result more *lone* clicks from *strangers* than anything else
explains. Only an excess over all of these is taken for fakes:

- Strangers may simply like the result, but then they also click it on pages where they click others.
- It may satisfy everybody at once, but then the other visitors click it alone too.
- Strangers may be the kind of people who stop after one click, but then they do not click it more often than others do.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # it loads `stats`, which is slow, only when that is used

from ulter.arrays import Array, Salt, combine, first_of, uniform
from ulter.logs.log import ClickLog

FEWEST_CLICKS = 6  # of a result, for it to be tested
FALSELY_LONE = 0.05  # of the results that seem to be clicked alone too often
FALSE_ALARMS = 0.002  # the chance that a log with no fakes is taken to have some
FALSE_FINDS = 0.2  # once it is, at most this share of the results that are found are honest
TIMES_EXPECTED = 1.5  # a smaller excess decides little, though it is beyond chance in a large log


class Clicks(NamedTuple):
    """Each click's impression, and a code from 0 for its pair of a query and a result."""

    impression: Array
    pair: Array

    @classmethod
    def of(cls, log: ClickLog) -> "Clicks":
        with_clicks = np.flatnonzero(log["clicks"])
        impressions = []
        pairs = []
        for rows in log.select(with_clicks).row_blocks():
            clicked = np.flatnonzero(rows.click)
            impressions.append(with_clicks[rows.impression[clicked]])
            pairs.append(log.candidates.memory_keys(rows.candidate[clicked]))
        return cls(np.concatenate(impressions), pd.factorize(np.concatenate(pairs))[0])


class Comparison(NamedTuple):
    """For each pair: how many of so many clicks are of some kind, and what share of them should be."""

    of_the_kind: Array
    clicks: Array
    usual_share: Array

    def where(self, keep: Array) -> "Comparison":
        return Comparison(*(column[keep] for column in self))

    def chances(self) -> Array:
        """Of so many or more."""
        chances = scipy.stats.binom.sf(self.of_the_kind - 1, self.clicks, self.usual_share)
        return np.asarray(np.maximum(chances, np.finfo(float).tiny))

    def pooled_chance(self) -> float:
        """The same for all the pairs together, by Fisher's method."""
        return float(scipy.stats.combine_pvalues(self.chances()).pvalue)

    def explained(self) -> Array:
        """How many clicks of the kind would go with the others."""
        others = self.clicks - self.of_the_kind
        return np.asarray((others + 0.5) * self.usual_share / (1 - self.usual_share))


class Pages(NamedTuple):
    """For each impression: a code from 0 for its query, its number of clicks, and whether it counts as evidence."""

    query: Array
    clicks: Array
    is_evidence: Array


class PairCounts(NamedTuple):
    """For each pair: its clicks by kind, and what share of clicks should be from strangers, or lone."""

    strangers_lone: Array
    strangers: Array
    lone: Array
    clicks: Array
    strangers_share: Array
    lone_share: Array

    @classmethod
    def of(cls, clicks: Clicks, pages: Pages, is_stranger: Array) -> "PairCounts":
        """`is_stranger` is by impression."""
        pair_query = pages.query[clicks.impression[first_of(clicks.pair, clicks.pair.max() + 1)]]

        def its_clicks(on_pages: Array | bool = True) -> Array:
            return np.bincount(clicks.pair, (on_pages & pages.is_evidence)[clicks.impression])

        def its_querys_pages(which: Array | bool = True, each_counts: Array | int = 1) -> Array:
            return np.asarray(
                np.bincount(pages.query, (which & pages.is_evidence) * each_counts)[pair_query]
            )

        is_lone = pages.clicks == 1
        lone = its_clicks(is_lone)
        total = its_clicks()

        # If clicks are independent, one is lone as often as the other results get none. If people stop after a click,
        # it is lone as often as the other results' clicks are.
        pages_without_it = np.maximum(its_querys_pages() - total, 0)
        if_independent = (its_querys_pages(pages.clicks == 0) + 1) / (pages_without_it + 2)
        others_lone = its_querys_pages(is_lone) - lone
        others_clicks = its_querys_pages(each_counts=pages.clicks) - total
        if_people_stop = (others_lone + 1) / (others_clicks + 2)

        from_strangers = its_querys_pages(is_stranger) * _times_more_clicks(pages, is_stranger)
        return cls(
            strangers_lone=its_clicks(is_stranger & is_lone),
            strangers=its_clicks(is_stranger),
            lone=lone,
            clicks=total,
            strangers_share=from_strangers / (from_strangers + its_querys_pages(~is_stranger) + 1),
            lone_share=np.maximum(if_independent, if_people_stop),
        )

    def where(self, keep: Array) -> "PairCounts":
        return PairCounts(*(column[keep] for column in self))

    @property
    def against_others_lone_clicks(self) -> Comparison:
        return Comparison(self.strangers_lone, self.lone, self.strangers_share)

    @property
    def against_all_others_clicks(self) -> Comparison:
        return Comparison(self.strangers, self.clicks, self.strangers_share)

    @property
    def against_own_other_clicks(self) -> Comparison:
        # Where some people stop and some do not, a high result is lone more often than `lone_share`, for everybody.
        among_others = (self.lone - self.strangers_lone) / (self.clicks - self.strangers + 2)
        return Comparison(
            self.strangers_lone, self.strangers, np.maximum(self.lone_share, among_others)
        )


def _times_more_clicks(pages: Pages, is_stranger: Array) -> float:
    """How many times the others' clicks strangers make on a page of any query, and 1 if they make fewer."""
    strangers = pages.clicks[pages.is_evidence & is_stranger]
    others = pages.clicks[pages.is_evidence & ~is_stranger]
    if not strangers.any() or not others.any():
        return 1.0
    return max(float(strangers.mean() / others.mean()), 1.0)


def faked(log: ClickLog) -> Array:
    """For each impression, whether it is among the excess. Which of the alike pages those are is drawn by their ids."""
    person = np.where(log.users > 0, log.users, log.sessions)
    if not person.any() or not log.clicks:
        return np.zeros(log.impressions, bool)
    return faked_among(log["key"], person, log.folded_queries, Clicks.of(log))


def faked_among(key: Array, person: Array, folded_query: Array, clicks: Clicks) -> Array:
    """`faked`, from the hashes of each impression. Some must have a person, and some a click."""
    is_faked = np.zeros(len(key), bool)
    on_page = np.bincount(clicks.impression, minlength=len(key))
    pages = Pages(pd.factorize(folded_query)[0], on_page, is_evidence=np.ones(len(key), bool))
    is_often_lone = _is_often_lone(PairCounts.of(clicks, pages, is_stranger=person == 0))
    if not is_often_lone.any():
        return is_faked

    # People repeat a search and click what they clicked before, so a search counts once, and cannot vouch for itself.
    visitor = pd.factorize(person)[0]
    search = pd.factorize(np.where(person > 0, combine(person, folded_query), key))[0]
    pages = pages._replace(is_evidence=_has_lowest_key(search, key))

    # A stranger is an id that no other search vouches for. Faked ids may be used again, so three rules are tried: any
    # page vouches, only one without a lone click does, or only one with several clicks.
    for vouches in (on_page >= 0, on_page != 1, on_page > 1):
        others_that_vouch = (
            np.bincount(visitor, vouches)[visitor] - np.bincount(search, vouches)[search]
        )
        is_stranger = (others_that_vouch == 0) | (person == 0)
        counts = PairCounts.of(clicks, pages, is_stranger)
        suspects = counts.where(is_often_lone)
        comparisons = (suspects.against_all_others_clicks, suspects.against_own_other_clicks)
        if any(comparison.pooled_chance() > FALSE_ALARMS for comparison in comparisons):
            continue
        is_tested = counts.clicks >= FEWEST_CLICKS
        faked_share = np.zeros(len(is_tested))
        faked_share[is_tested] = _faked_shares(counts.where(is_tested))
        page = clicks.impression
        is_drawn = uniform(combine(key[page], Salt.FAKED)) < faked_share[clicks.pair]
        is_faked[page[is_drawn & is_stranger[page] & (on_page[page] == 1)]] = True
    return is_faked


def _has_lowest_key(group: Array, key: Array) -> Array:
    """True for one member of each group, and for the same one in any order of the log."""
    lowest = np.full(group.max() + 1, key.max())
    np.minimum.at(lowest, group, key)
    return np.asarray(key == lowest[group])


def _is_often_lone(counts: PairCounts) -> Array:
    """Which results are clearly clicked alone too often, by whatever visitors."""
    is_tested = counts.clicks >= FEWEST_CLICKS
    chances = Comparison(counts.lone, counts.clicks, counts.lone_share).where(is_tested).chances()
    is_often_lone = np.zeros(len(is_tested), bool)
    is_often_lone[is_tested] = scipy.stats.false_discovery_control(chances) < FALSELY_LONE
    return is_often_lone


def _faked_shares(counts: PairCounts) -> Array:
    """For each pair, the share of its lone clicks from strangers that no comparison explains, nor chance."""
    comparisons = (counts.against_others_lone_clicks, counts.against_own_other_clicks)
    chances = [comparison.chances() for comparison in comparisons]
    joint_chance = scipy.stats.combine_pvalues(np.array(chances), axis=0).pvalue
    is_unlikely = scipy.stats.false_discovery_control(joint_chance) < FALSE_FINDS

    honest_lone = np.max([comparison.explained() for comparison in comparisons], axis=0)
    honest = counts.against_all_others_clicks.explained()
    is_large = (counts.strangers_lone > TIMES_EXPECTED * honest_lone) & (
        counts.strangers > TIMES_EXPECTED * honest
    )
    excess = np.minimum(counts.strangers_lone - honest_lone, counts.strangers - honest)
    return np.where(is_unlikely & is_large, excess / np.maximum(counts.strangers_lone, 1), 0.0)
