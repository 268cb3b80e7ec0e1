"""The demo's simulated shop: the same bytes every time, and a known truth to measure against."""

from typing import Any

import numpy as np

from ulter.ranks import ndcg
from ulter.simulation import Users, simulate, synthetic_corpus

USERS = Users(eta=1.0)
# The production ranker: fixed weights that are part right and part wrong.
PRODUCTION = np.array([0.5, -0.2, 0.1, 0.0, 0.6, 0.0, -0.7, 0.5])


def demo_files() -> dict[str, str]:
    """The text of each file, by its name in the workspace."""
    corpus = synthetic_corpus(600, 10, len(PRODUCTION), seed=1)
    clicks = simulate(
        corpus,
        20_000,
        users=USERS,
        rankers=(corpus.features * PRODUCTION).sum(axis=1).round(6),
        people=5000,
        days=14,
        seed=1,
    )
    return {
        "data/clicks/demo.csv": clicks.to_csv(
            index=False, lineterminator="\n", date_format="%Y-%m-%dT%H:%M:%SZ"
        ),
        "data/features/demo.csv": corpus.frame().to_csv(
            index=False, lineterminator="\n", float_format="%.3f"
        ),
    }


def true_quality(models: dict[str, Any]) -> dict[str, float]:
    """NDCG@10 on the true grades of queries that the log never saw."""
    unseen = synthetic_corpus(2000, 10, len(PRODUCTION), seed=2)
    scores = {"production": unseen.features @ PRODUCTION}
    for name, model in models.items():
        scores[name] = model.predict(unseen.frame())
    return {
        name: float(ndcg(score, unseen.grades, unseen.offsets).mean())
        for name, score in scores.items()
    }
