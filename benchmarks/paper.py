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
from benchmarks.common import IMAGES, fold, production_weights, show
from ulter.arrays import Array
from ulter.ranks import value_of_rank
from ulter.simulation import Users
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


if __name__ == "__main__":
    plot_experiments()
