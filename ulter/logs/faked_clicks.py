"""Find searches that were faked for one result: a fresh id searches, clicks that result alone, and leaves.

No one such page looks odd. Together they give the result more *lone* clicks from *strangers* than anything else
explains. Strangers may simply like the result, but then they also click it on pages where they click others. Or it may
satisfy everybody at once, but then the other visitors click it alone too. Only an excess over both is taken for fakes.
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
        """The same for all the pairs together, by Stouffer's method."""
        expected = self.clicks * self.usual_share
        variance = expected * (1 - self.usual_share)
        varies = variance > 0
        z = (self.of_the_kind - expected)[varies] / np.sqrt(variance[varies])
        return float(scipy.stats.norm.sf(z.sum() / np.sqrt(max(len(z), 1))))

    def explained(self) -> Array:
        """How many clicks of the kind would go with the others."""
        others = self.clicks - self.of_the_kind
        return np.asarray((others + 0.5) * self.usual_share / (1 - self.usual_share))


class PairCounts(NamedTuple):
    """For each pair: its clicks by kind, and what share of clicks should be from strangers, or lone."""

    strangers_lone: Array
    strangers: Array
    lone: Array
    clicks: Array
    strangers_share: Array
    lone_share: Array

    @classmethod
    def of(cls, clicks: Clicks, query: Array, is_stranger: Array, on_page: Array) -> "PairCounts":
        """The arrays are by impression, and `on_page` counts its clicks."""
        by_stranger = is_stranger[clicks.impression]
        is_lone = on_page[clicks.impression] == 1
        lone = np.bincount(clicks.pair, is_lone)
        total = np.bincount(clicks.pair)
        query_of = query[clicks.impression[first_of(clicks.pair, len(total))]]

        def in_its_query(by_impression: Array | None = None) -> Array:
            return np.asarray(np.bincount(query, by_impression)[query_of])

        # If clicks are independent, one is lone as often as the other results get none. If people stop after a click,
        # it is lone as often as the other results' clicks are.
        pages = in_its_query()
        if_independent = (in_its_query(on_page == 0) + 1) / (np.maximum(pages - total, 0) + 2)
        others_lone = in_its_query(on_page == 1) - lone
        if_people_stop = (others_lone + 1) / (in_its_query(on_page) - total + 2)
        return cls(
            strangers_lone=np.bincount(clicks.pair, by_stranger & is_lone),
            strangers=np.bincount(clicks.pair, by_stranger),
            lone=lone,
            clicks=total,
            strangers_share=in_its_query(is_stranger) / (pages + 1),
            lone_share=np.maximum(if_independent, if_people_stop),
        )

    def where(self, keep: Array) -> "PairCounts":
        return PairCounts(*(column[keep] for column in self))

    @property
    def against_other_visitors(self) -> Comparison:
        return Comparison(self.strangers_lone, self.lone, self.strangers_share)

    @property
    def against_other_clicks(self) -> Comparison:
        return Comparison(self.strangers_lone, self.strangers, self.lone_share)


def faked(log: ClickLog) -> Array:
    """For each impression, whether it is among the excess. Which of the alike pages those are is drawn by their ids."""
    person = np.where(log.users > 0, log.users, log.sessions)
    if not person.any() or not log.clicks:
        return np.zeros(log.impressions, bool)
    return faked_among(log["key"], person, log.folded_queries, Clicks.of(log))


def faked_among(key: Array, person: Array, folded_query: Array, clicks: Clicks) -> Array:
    """`faked`, from the hashes of each impression. Some must have a person, and some a click."""
    is_faked = np.zeros(len(key), bool)
    visitor = pd.factorize(person)[0]
    query = pd.factorize(folded_query)[0]
    on_page = np.bincount(clicks.impression, minlength=len(key))

    # A stranger is an id that no other page vouches for. Faked ids may be used again, so three rules are tried: any
    # page vouches, only one without a lone click does, or only one with several clicks.
    for vouches in (on_page >= 0, on_page != 1, on_page > 1):
        others_that_vouch = np.bincount(visitor, vouches)[visitor] - vouches
        is_stranger = (others_that_vouch == 0) | (person == 0)
        counts = PairCounts.of(clicks, query, is_stranger, on_page)
        is_tested = counts.clicks >= FEWEST_CLICKS
        tested = counts.where(is_tested)
        is_often_lone = _is_often_lone(tested)
        if not is_often_lone.any():
            break
        if tested.against_other_visitors.where(is_often_lone).pooled_chance() > FALSE_ALARMS:
            continue
        faked_share = np.zeros(len(is_tested))
        faked_share[is_tested] = _faked_shares(tested)
        page = clicks.impression
        is_drawn = uniform(combine(key[page], Salt.FAKED)) < faked_share[clicks.pair]
        is_faked[page[is_drawn & is_stranger[page] & (on_page[page] == 1)]] = True
    return is_faked


def _is_often_lone(counts: PairCounts) -> Array:
    """Which results are clearly clicked alone too often, by whatever visitors."""
    chances = Comparison(counts.lone, counts.clicks, counts.lone_share).chances()
    return np.asarray(scipy.stats.false_discovery_control(chances) < FALSELY_LONE)


def _faked_shares(counts: PairCounts) -> Array:
    """For each pair, the share of its lone clicks from strangers that neither comparison explains, nor chance."""
    comparisons = (counts.against_other_visitors, counts.against_other_clicks)
    chances = [comparison.chances() for comparison in comparisons]
    joint_chance = scipy.stats.combine_pvalues(np.array(chances), axis=0).pvalue
    is_unlikely = scipy.stats.false_discovery_control(joint_chance) < FALSE_FINDS

    honest = np.max([comparison.explained() for comparison in comparisons], axis=0)
    is_found = is_unlikely & (counts.strangers_lone > TIMES_EXPECTED * honest)
    return np.where(is_found, 1 - honest / np.maximum(counts.strangers_lone, 1), 0.0)
