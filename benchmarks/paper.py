"""Experiments 1 to 4 of Joachims, Swaminathan and Schnabel (2017), with the plain Propensity SVM-Rank.

python -m benchmarks.paper

Clicks are simulated on MQ2007 with grades made binary, and the measure is the mean rank of relevant
results on unseen queries, over five folds. Then: training time against log size, a log in which no
query repeats, and RankLens's real clicks.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ulter
from benchmarks.common import DATA, IMAGES, fastest, fold, production_weights, show
from ulter.arrays import Array
from ulter.ranks import ndcg, value_of_rank
from ulter.simulation import Users, simulate, synthetic_corpus
from ulter.sources.letor import Judgments

COSTS = (0.1, 1.0, 10.0)
CLICKS = 50_000


def ranks_of(scores: Array, corpus: Judgments) -> Array:
    return value_of_rank(scores, corpus.offsets, np.arange(1.0, 1000))


def tuned(train: Judgments, clicks: Array, held_out: Array, propensity: Array, clips: tuple[float, ...]) -> Array:
    """As in the paper: C and the clip by the inverse-propensity risk on a separate 15% of clicks."""
    fits = [
        ulter.PropensitySVMRank(C, clip=clip, tol=3e-3)
        .fit(train.features, clicks, qid=train.query, propensity=propensity)
        .coef_
        for clip in clips
        for C in COSTS
    ]
    weight = held_out / np.maximum(propensity, min(clips))
    return min(fits, key=lambda w: weight @ ranks_of(train.features @ w, train))


def experiment(
    clicks: int = CLICKS, eta: float = 1.0, noise: float = 0.1, assumed: float | None = None, extra: bool = False
) -> dict[str, float]:
    results = []
    for number in range(5):
        train, test = (replace(part, grades=1.0 * (part.grades > 0)) for part in fold("mq2007", number))
        production = production_weights(train, number)
        position = ranks_of(
            train.features @ production + 1e-9 * np.random.default_rng(0).random(len(train.grades)), train
        )
        # With one fixed ranking for each query, a log is just a count of clicks for each result.
        chance, rng = Users(eta=eta, noise=noise).click_chance(position, train.grades), np.random.default_rng(number)
        counts, held_out = (rng.multinomial(size, chance / chance.sum()) for size in (clicks, round(0.15 * clicks)))
        fit = partial(tuned, train, counts, held_out, position ** -(eta if assumed is None else assumed))
        weights = {"Production": production, "Naive": fit((1.0,)), "Propensity": fit((0.0,))}
        if extra:
            weights["Clipped propensity"] = fit((0.0, 0.03, 0.1, 0.3, 1.0))
            weights["Skyline"] = tuned(train, train.grades, train.grades, np.ones(len(position)), (1.0,))
        results.append(
            {name: np.average(ranks_of(test.features @ w, test), weights=test.grades) for name, w in weights.items()}
        )
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


def plot_experiments() -> None:
    panels: list[tuple[str, str, Any, dict[str, Any]]] = [
        ("1, 2. Clicks", "clicks", (300, 3000, 30_000, 300_000), {"extra": True}),
        ("3. Bias: eta", "eta", (0, 0.5, 1, 1.5, 2), {}),
        ("3. Noise", "noise", (0, 0.1, 0.2, 0.3), {}),
        ("4. Assumed eta (the truth is 1)", "assumed", (0, 0.5, 1, 1.5, 2), {}),
    ]
    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (title, knob, values, options) in zip(figure.subplots(2, 2).ravel(), panels, strict=True):
        results = [experiment(**{knob: value}, **options) for value in values]
        for name in results[0]:
            axes.plot(values, [result[name] for result in results], marker="o", label=name)
        axes.set(xlabel=title, ylabel="Mean rank of relevant results", xscale="log" if knob == "clicks" else "linear")
        show(
            title,
            [
                {knob: value} | {name: f"{rank:.2f}" for name, rank in result.items()}
                for value, result in zip(values, results, strict=True)
            ],
        )
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(IMAGES / "paper.png", dpi=100)


def never_repeating() -> None:
    """Every impression is a new query, so the log and the training set grow together."""
    rows, unseen = [], synthetic_corpus(2000, seed=99)
    for size in (10_000, 30_000, 100_000, 300_000):
        corpus = synthetic_corpus(size)
        log = ulter.read_log(simulate(corpus, size, repeats=False), corpus.frame(), segments=[])
        bias = ulter.calibrate(log)
        seconds = fastest(partial(ulter.train, log, bias, "svm", C=1, clip=0), 3)
        row = {
            "Rows": f"{len(log):,}",
            "One SVM fit, preparation included": f"{seconds:.2f} s",
            "For a million rows": f"{seconds / len(log) * 1e6:.2f} s",
        }
        for learner in ("naive", "svm", "auto") if size == 30_000 else ():
            scores = ulter.train(log, bias, learner).predict(unseen.frame())
            row[f"{learner} NDCG@10"] = f"{ndcg(scores, unseen.grades, unseen.offsets).mean():.3f}"
        rows.append(row)
    show("No query repeats (synthetic features)", rows)


def ranklens() -> None:
    past, recent = ulter.read_log(DATA / "ranklens/clicks.csv.gz", DATA / "ranklens/features.csv").split()
    bias = ulter.calibrate(past)
    models = {learner: ulter.train(past, bias, learner) for learner in ("naive", "svm", "auto")}
    rows = []
    for name, model in models.items():
        verdicts = {
            "Over the logged (random) order": ulter.compare(model, None, recent, bias),
            "Over naive": ulter.compare(model, models["naive"], recent, bias),
        }
        rows.append(
            {"Learner": f"{name} ({model.learner})"}
            | {title: f"{v.lift:+.3f} ({v.low:+.3f} to {v.high:+.3f})" for title, v in verdicts.items()}
        )
    show("RankLens, real clicks: lift in corrected DCG@10 on the latest fifth", rows)


if __name__ == "__main__":
    plot_experiments()
    never_repeating()
    ranklens()
