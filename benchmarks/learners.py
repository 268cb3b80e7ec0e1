"""The features-only form against LightGBM and XGBoost on unseen queries. Clicks are simulated over MQ2007 and MQ2008.

python -m benchmarks.learners [mq2007|mq2008] [HOW_MANY_LOG_SIZES]
python -m benchmarks.learners auto

`auto` gives that column alone, without the hours that the peers take.
"""

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import SETTINGS, fold, production_weights, setting_log, show
from benchmarks.peers import LEAVES, PEERS, ROUNDS, Fitted, Shown, fit_peer
from ulter.arrays import Array
from ulter.ranks import ndcg
from ulter.sources.letor import Judgments

CLICKS = (2_000, 20_000, 200_000)
FOLDS = range(5)
SETS = ("mq2007", "mq2008")


class Tuned(NamedTuple):
    quality: Array  # by test query
    seconds: float  # for one fit, at the quicker tree size


def quality(scores: Array, test: Judgments) -> Array:
    return ndcg(scores, test.grades, test.offsets)


def skyline(train: Judgments, test: Judgments) -> Array:
    """LambdaMART on the true grades."""
    parameters = {
        "objective": "lambdarank",
        "num_leaves": 15,
        "learning_rate": 0.05,
        "feature_fraction": 0.5,
        "num_threads": 1,
        "verbosity": -1,
    }
    booster = lightgbm.train(
        parameters, lightgbm.Dataset(train.features, train.grades, group=np.diff(train.offsets)), 200
    )
    return quality(np.asarray(booster.predict(test.features)), test)


def peers_in(name: str, setting: str, clicks: int) -> dict[str, Tuned]:
    fits: dict[str, list[dict[int, Fitted]]] = defaultdict(list)
    for f in FOLDS:
        shown = Shown.of(setting_log(fold(name, f)[0], setting, clicks, f), fold(name, f)[0])
        for peer in PEERS:
            fits[peer].append({leaves: fit_peer(peer, leaves, shown, *fold(name, f)) for leaves in LEAVES})
    return {peer: tuned(name, by_fold) for peer, by_fold in fits.items()}


def tuned(name: str, fits: list[dict[int, Fitted]]) -> Tuned:
    """Each fold takes the setting with the best true NDCG on the other four."""
    results = {
        (leaves, rounds): [quality(fit[leaves].scores[rounds], fold(name, f)[1]) for f, fit in enumerate(fits)]
        for leaves in LEAVES
        for rounds in ROUNDS
    }

    def held_out(f: int) -> Array:
        return max(results.values(), key=lambda parts: np.concatenate(parts[:f] + parts[f + 1 :]).mean())[f]

    quickest = min(np.mean([fit[leaves].seconds for fit in fits]) for leaves in LEAVES)
    return Tuned(np.concatenate([held_out(f) for f in FOLDS]), float(quickest))


def ours_in(
    name: str, setting: str, clicks: int, others: Sequence[str] = ("svm", "naive")
) -> tuple[dict[str, Array], float]:
    results, seconds = defaultdict(list), 0.0
    for f in FOLDS:
        train, test = fold(name, f)
        log = ulter.read_log(setting_log(train, setting, clicks, f), train.frame(), segments=[])
        began = time.process_time()
        bias = ulter.calibrate(log)
        models = {"auto": ulter.train(log, bias, context=False)}
        seconds += (time.process_time() - began) / len(FOLDS)
        models |= {learner: ulter.train(log, bias, learner, context=False) for learner in others}
        for learner, model in models.items():
            results[learner].append(quality(model.predict(test.frame()), test))
    return {learner: np.concatenate(parts) for learner, parts in results.items()}, seconds


def paired(difference: Array) -> str:
    return f"{difference.mean():+.3f} ± {difference.std() / np.sqrt(len(difference)):.3f}"


def compare_on(name: str, sizes_of_log: Sequence[int]) -> None:
    pairs = [fold(name, f) for f in FOLDS]
    production = np.concatenate(
        [quality(test.features @ production_weights(train, f), test) for f, (train, test) in enumerate(pairs)]
    )
    top = np.concatenate([skyline(*pair) for pair in pairs])
    rows: list[dict[str, Any]] = []
    costs, leads = [], defaultdict(list)
    for clicks in sizes_of_log:
        for setting in SETTINGS:
            peers = peers_in(name, setting, clicks)
            ours, seconds = ours_in(name, setting, clicks)
            lead = ours["auto"] - max((scores for scores, _ in peers.values()), key=np.mean)
            leads[clicks].append(lead)
            share = (ours["auto"] - production).mean() / (top - production).mean()
            error = (
                (ours["auto"] - production - share * (top - production)).std()
                / np.sqrt(len(top))
                / (top - production).mean()
            )
            rows.append(
                {"Clicks": f"{clicks:,}", "Setting": setting}
                | {learner: f"{scores.mean():.3f}" for learner, scores in ours.items()}
                | {peer: f"{scores.mean():.3f}" for peer, (scores, _) in peers.items()}
                | {"auto - better peer": paired(lead), "Way to the skyline": f"{share:.0%} ± {error:.0%}"}
            )
            if clicks == CLICKS[-1]:
                theirs = {peer: result.seconds for peer, result in peers.items()}
                costs.append(
                    {"Setting": setting, "ulter, calibration and tuning included": f"{seconds:.1f}"}
                    | {f"{peer}, one fit": f"{cost:.1f}" for peer, cost in theirs.items()}
                    | {"ulter / LightGBM": f"{seconds / theirs['LightGBM']:.2f}"}
                )
    show(f"{name}: NDCG@10; production {production.mean():.3f}, skyline {top.mean():.3f}", rows)
    show(
        "Mean lead over the better peer",
        [{f"{clicks:,} clicks": paired(np.mean(lead, axis=0)) for clicks, lead in leads.items()}],
    )
    if costs:
        show("CPU seconds at 200,000 clicks", costs)


if __name__ == "__main__":
    with threadpool_limits(1):
        if sys.argv[1:] == ["auto"]:
            for cell in itertools.product(CLICKS, SETS, SETTINGS):
                found, spent = ours_in(cell[1], cell[2], cell[0], others=())
                print(*cell, f"{found['auto'].mean():.4f}, {spent:.1f} s", flush=True)
        else:
            for data_set in sys.argv[1:2] or SETS:
                compare_on(data_set, CLICKS[: int(sys.argv[2])] if sys.argv[2:] else CLICKS)
