"""Queries and results with known grades, and the production rankers that order them."""

import numpy as np

from ulter.arrays import Array, centred, offsets_of
from ulter.sources.letor import Judgments

HIDDEN_NOISE = 1.0  # in grades


def synthetic_corpus(
    queries: int = 500,
    results: int = 10,
    features: int = 10,
    *,
    short_lists: float = 0.0,
    seed: int = 0,
) -> Judgments:
    """Grades 0 to 2 follow the features by one rule for every seed, with noise.

    A `short_lists` share of the queries has a third of the results, and better ones.
    """
    rng = np.random.default_rng([seed, 1])
    short = rng.random(queries) < short_lists
    lengths = np.where(short, max(results // 3, 2), results)
    offsets = offsets_of(lengths)
    X = np.round(rng.standard_normal((offsets[-1], features)), 3)
    X[:, 0] += np.repeat(np.where(short, 2, 0), lengths)
    # Each feature matters less than the one before, and every third counts against a result.
    number = np.arange(features)
    weights = 0.75**number * np.where(number % 3 == 2, -1, 1)
    signal = (X * weights).sum(axis=1) / np.sqrt((weights**2).sum())
    merit = signal + 0.5 * rng.standard_normal(len(X))
    within = np.arange(len(X)) - np.repeat(offsets[:-1], lengths)
    return Judgments(
        X,
        [f"f{index + 1}" for index in range(features)],
        np.digitize(merit, [0.5, 1.2]).astype(float),
        offsets,
        np.char.add("q", np.arange(queries).astype(str)).astype(object),
        np.char.add("d", within.astype(str)).astype(object),
        np.ones(len(X)),
    )


def weak_ranker(corpus: Judgments, *, quality: float = 0.4, seed: int = 0) -> Array:
    """Feature weights of a linear ranker that is part right (`quality`) and part prejudice."""
    X = np.nan_to_num(corpus.features)
    X = np.column_stack([centred(column, corpus.query) for column in X.T])
    spread = X.std(axis=0)
    spread[spread == 0] = 1.0
    X /= spread
    ridge = 0.01 * len(X) * np.eye(X.shape[1])
    right = np.linalg.solve(X.T @ X + ridge, X.T @ corpus.grades)
    right /= max((X @ right).std(), 1e-12)
    prejudice = np.random.default_rng([seed, 2]).standard_normal(X.shape[1])
    prejudice -= right * ((X @ prejudice) @ (X @ right)) / len(X)
    prejudice /= max((X @ prejudice).std(), 1e-9)
    weights = quality * right + np.sqrt(1 - quality**2) * prejudice
    return np.round(weights, 6) / spread


def incumbent(corpus: Judgments, kind: str, *, seed: int = 0) -> Array:
    """A score for each row, from the ranker that a site already has.

    "weak" is part prejudice. "good" is a ridge regression on the true grades. "hidden" adds a noisy view of
    the grade itself, which no feature holds.
    """
    X = np.nan_to_num(corpus.features)
    if kind == "weak":
        return X @ weak_ranker(corpus, seed=seed)
    good = X @ weak_ranker(corpus, quality=1.0)
    if kind == "good":
        return good
    noise = np.random.default_rng([seed, 9]).standard_normal(len(X))
    return good + (corpus.grades + HIDDEN_NOISE * noise) / HIDDEN_NOISE
