"""A simulated site on a graded set: queries repeat, an incumbent shows its top 10, and tomorrow brings new queries."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.common import letor, production_weights
from ulter.arrays import Array, offsets_of
from ulter.ranks import dcg, value_of_rank
from ulter.simulation import Users, incumbent, simulate
from ulter.sources.letor import Judgments

INCUMBENTS = ("weak", "good", "hidden")
APPEAL = np.array([0.08, 0.35, 0.7])  # the chance of a click at the top, by grade
USERS = Users(noise=0)  # the corpus's grades are then those chances
SKEW = 0.8
KNOWN_SHARE = 0.75  # of the queries, and of tomorrow's traffic
PEOPLE = 20_000


@dataclass(frozen=True)
class Site:
    """`page` holds each query's top 10, the most asked query first, with its appeal in place of the grade."""

    page: Judgments
    rank: Array  # the incumbent's, for each row of `page`
    known: int  # how many queries, from the first, have been asked before
    scores: Array  # the incumbent's

    def log(self, impressions: int, seed: int, scores: Array | None = None, **options: object) -> pd.DataFrame:
        """Traffic on the known queries, with 10% swaps, ordered by `scores` or else by the incumbent."""
        known = self.page.subset(np.arange(self.known))
        order = (-self.rank if scores is None else scores)[: len(known.grades)]
        usual = {"users": USERS, "rankers": order, "skew": SKEW, "people": PEOPLE, "seed": seed}
        return simulate(known, impressions, **usual | options)

    def frame(self) -> pd.DataFrame:
        """Every list as the reranker is handed it."""
        return self.page.frame().assign(first_stage_position=self.rank)

    def quality(self, scores: Array) -> dict[str, float]:
        """True DCG@10 over the ideal's, on all of tomorrow's traffic and on its new queries."""
        popularity = np.arange(1, self.known + 1) ** -SKEW
        new = np.arange(len(self.page.query_ids)) >= self.known
        traffic = np.concatenate(
            [KNOWN_SHARE * popularity / popularity.sum(), np.full(new.sum(), (1 - KNOWN_SHARE) / new.sum())]
        )
        ours, ideal = (traffic * dcg(by, self.page.grades, self.page.offsets) for by in (scores, self.page.grades))
        return {"all": ours.sum() / ideal.sum(), "new": ours[new].sum() / ideal[new].sum()}


@cache
def site(name: str, kind: str, seed: int) -> Site:
    corpus, rng = letor(name), np.random.default_rng([seed, 11])
    scores = (
        corpus.features @ production_weights(corpus, seed) if kind == "weak" else incumbent(corpus, kind, seed=seed)
    )
    rank = value_of_rank(scores + 1e-9 * rng.random(len(scores)), corpus.offsets, np.arange(1.0, 1000)).astype(int)
    by_popularity = rng.permutation(len(corpus.query_ids))
    popularity_rank = np.argsort(by_popularity)[corpus.query]
    rows = np.flatnonzero(rank <= 10)
    rows = rows[np.argsort(popularity_rank[rows], kind="stable")]
    page = replace(
        corpus,
        features=corpus.features[rows],
        grades=APPEAL[corpus.grades[rows].astype(int)],
        offsets=offsets_of(np.bincount(popularity_rank[rows])),
        query_ids=corpus.query_ids[by_popularity],
        doc_ids=corpus.doc_ids[rows],
        costs=corpus.costs[rows],
    )
    return Site(page, rank[rows], round(KNOWN_SHARE * len(by_popularity)), scores[rows])
