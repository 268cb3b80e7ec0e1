"""PropensitySVMRank.fit against LinearSVC on merged, weighted pairs. All clicks are simulated.

python -m benchmarks.solver
"""

import time
import tracemalloc
import warnings
from functools import partial
from typing import Any

import numpy as np
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.common import DATA, clicks_log, fastest, production_weights, show
from ulter.arrays import Array, ranges
from ulter.ranking.svm.estimator import PropensitySVMRank
from ulter.sources.letor import read_letor

Problem = tuple[Array, Array, Array, Array]


def mq2008() -> Problem:
    corpus = read_letor([DATA / "mq2008" / f"S{part}.txt.gz" for part in (1, 2, 3)])
    log = clicks_log(corpus, 20_000, rankers=corpus.features @ production_weights(corpus, 0), designs={})
    sums = log.groupby(["query_id", "doc_id"], observed=True).agg({"click": "sum", "position": "max"})
    sums = corpus.frame()[["query_id", "doc_id"]].join(sums, on=["query_id", "doc_id"])
    return (
        corpus.features,
        sums["click"].fillna(0).to_numpy(),
        corpus.query,
        1 / sums["position"].fillna(1).to_numpy(),
    )


def synthetic(rows: int) -> Problem:
    """Lists of 20 in a weak ranker's order, with one click for every ten rows."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 136), dtype=np.float32)
    merit = X @ (rng.standard_normal(136) / np.sqrt(136)).astype(np.float32)
    ranker = (merit + 2 * rng.standard_normal(rows)).reshape(-1, 20)
    propensity = 1 / (np.argsort(np.argsort(-ranker)).ravel() + 1)
    chance = propensity * np.where(merit + 0.5 * rng.standard_normal(rows) > 0.8, 1, 0.1)
    return X, rng.multinomial(rows // 10, chance / chance.sum()), np.arange(rows) // 20, propensity


def ours(problem: Problem, threads: int = 1) -> PropensitySVMRank:
    X, clicks, qid, propensity = problem
    return PropensitySVMRank(C=1.0, n_jobs=threads).fit(X, clicks, qid=qid, propensity=propensity)


def against_peer(name: str, problem: Problem, repeats: int) -> dict[str, Any]:
    X, clicks, qid, propensity = problem
    clicked = np.flatnonzero(clicks)
    starts = np.searchsorted(qid, qid[clicked])
    lengths = np.searchsorted(qid, qid[clicked], "right") - starts
    first, second = np.repeat(clicked, lengths), ranges(starts, lengths)
    first, second = first[first != second], second[first != second]
    weight = clicks[first] / propensity[first] / clicks.sum()
    sign = np.where(np.arange(len(first)) % 2, 1.0, -1.0)  # a classifier wants two classes
    pairs = (X[first] - X[second]) * sign[:, None]

    def objective(w: Array) -> float:
        return float(w @ w / 2 + weight @ np.maximum(0, 1 - sign * (pairs @ w)))

    peer = LinearSVC(loss="hinge", tol=1.0, fit_intercept=False, random_state=0)
    peer_time = fastest(lambda: peer.fit(pairs, sign, sample_weight=weight), min(repeats, 5), time.process_time)
    model = ours(problem)
    our_time = fastest(lambda: ours(problem), repeats * 3, time.process_time)
    return {
        "Problem": name,
        "ulter": f"{our_time:.4f} s",
        "LinearSVC": f"{peer_time:.3f} s",
        "Speed-up": f"{peer_time / our_time:.0f}x",
        "Our objective / the peer's": f"{objective(model.coef_) / objective(peer.coef_[0]):.5f}",
        "Gap": f"{model.duality_gap_:.1e}",
        "Passes": model.n_iter_,
    }


def main() -> None:
    warnings.simplefilter("error")
    large = synthetic(1_000_000)
    with threadpool_limits(1):
        rows = [against_peer("MQ2008 fold 1, 20,000 clicks", mq2008(), 10)]
        rows.append(against_peer("1M x 136 float32, 100,000 clicks", large, 2))
        show("CPU time on one thread, C = 1, best of several runs", rows)
        w = np.ones(136, np.float32)
        product = fastest(lambda: large[0] @ w, 10, time.process_time)
        one = fastest(partial(ours, large), 10, time.process_time)
        small = fastest(partial(ours, synthetic(100_000)), 10, time.process_time)
    # In turns, since a shared machine's speed drifts by more than the effect.
    turns = np.array([[fastest(partial(ours, large, threads), 1) for threads in (1, 2)] for _ in range(40)])
    low, gain, high = np.quantile(turns[:, 0] / turns[:, 1], [0.25, 0.5, 0.75])
    tracemalloc.start()
    ours(large)
    extra = tracemalloc.get_traced_memory()[1]
    figures = {
        "Time in products X @ w": f"{one / product:.1f}",
        "Extra memory / X": f"{extra / large[0].nbytes:.1%}",
        "Time against 100,000 rows": f"{one / small:.1f}x",
        "Two threads against one": f"{gain:.2f}x (quartiles {low:.2f} to {high:.2f})",
    }
    show("1M x 136", [figures])


if __name__ == "__main__":
    main()
