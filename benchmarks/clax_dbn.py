"""Held-out click likelihood on people who stop, against CLAX's DBN. Clicks are simulated on MQ2007.

python -m benchmarks.clax_dbn

It needs `pip install clax-models==0.1.1 jax==0.7.2`.
The DBN is trained by Adam in a compiled loop, with early stopping, at the best
of three learning rates; its time is that of the one fit, without compiling. Both run on one core.
"""

import os
import time
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from clax import DynamicBayesianNetwork
from flax import nnx

import ulter
from benchmarks.common import letor, production_weights, show
from ulter.bias.cascade import Clicks, best_fit
from ulter.simulation import Users, simulate

IMPRESSIONS, DEPTH = 100_000, 10
RATES, BATCH, MOST_EPOCHS, PATIENCE = (0.003, 0.01, 0.03), 1024, 200, 3
USERS = {
    "Leave after 50% of clicks": Users(cascade=0.5),
    "Leave after 90%": Users(cascade=0.9),
    "The same, and read down until they leave": Users(eta=0, cascade=0.9),
}


@nnx.jit
def step(model: Any, optimizer: Any, batch: dict[str, Any]) -> None:
    optimizer.update(model, nnx.grad(lambda own: own.compute_loss(batch).mean())(model))


@nnx.jit
def loss(model: Any, batch: dict[str, Any]) -> Any:
    """Minus the mean log-likelihood of a row."""
    chance = jnp.exp(model.predict_conditional_clicks(batch))
    return -jnp.log(jnp.where(batch["clicks"], chance, 1 - chance)).mean(where=batch["mask"])


def as_batch(clicks: Clicks) -> dict[str, Any]:
    place = pd.factorize(clicks.rows.impression)[0], clicks.rows.position - 1
    batch = {}
    for name, column in (
        ("query_doc_ids", clicks.result.astype(np.int32) + 1),
        ("clicks", np.float32(clicks.rows.click)),
    ):
        batch[name] = np.zeros((place[0].max() + 1, DEPTH), column.dtype)
        batch[name][place] = column
    return batch | {"mask": batch["query_doc_ids"] > 0}


def dbn(fitted: Clicks, held: Clicks, rate: float) -> tuple[float, float, float]:
    """The validation loss, the held-out loss, and CPU seconds."""
    whole, test = as_batch(fitted), as_batch(held)
    size = int(0.9 * len(whole["mask"]))
    validation = {name: column[size:] for name, column in whole.items()}
    model = DynamicBayesianNetwork(len(fitted.rank) + 1, rngs=nnx.Rngs(0))
    optimizer, rng = nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param), np.random.default_rng(0)
    step(model, optimizer, {name: column[:BATCH] for name, column in whole.items()})
    loss(model, validation), loss(model, test)
    losses, spent = [], 0.0
    while len(losses) < MOST_EPOCHS and (not losses or len(losses) - np.argmin(losses, axis=0)[0] <= PATIENCE):
        began = time.process_time()
        for rows in rng.permutation(size)[: size // BATCH * BATCH].reshape(-1, BATCH):
            step(model, optimizer, {name: column[rows] for name, column in whole.items()})
        on_validation = float(loss(model, validation))
        spent += time.process_time() - began
        losses.append((on_validation, float(loss(model, test))))
    return (*min(losses), spent)


def main() -> None:
    corpus, rows = letor("mq2007"), []
    for name, users in USERS.items():
        logger = corpus.features @ production_weights(corpus, 0)
        log = ulter.read_log(simulate(corpus, IMPRESSIONS, users=users, rankers=logger, cutoff=DEPTH), segments=[])
        clicks = Clicks.of(log)
        is_held = (log.times > np.quantile(log.times, 0.8))[clicks.rows.impression]
        fitted, held = clicks.where(~is_held), clicks.where(is_held)
        best_fit(held)  # loads the compiled kernel
        began = time.process_time()
        fit, seconds = best_fit(fitted), time.process_time() - began
        _, theirs, their_seconds = min(dbn(fitted, held, rate) for rate in RATES)
        rows.append(
            {"People": name, "ulter": f"{held.log_likelihood(held.chance(fit), fit.leaving).mean():.4f}"}
            | {"DBN": f"{-theirs:.4f}", "ulter, CPU": f"{seconds:.1f} s", "DBN, CPU": f"{their_seconds:.1f} s"}
        )
    show("Log-likelihood of a held-out row's click, given the rows above", rows)


if __name__ == "__main__":
    os.sched_setaffinity(0, {0})
    main()
