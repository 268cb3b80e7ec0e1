"""Position as a training feature, held constant when scoring."""

import numpy as np
import pandas as pd

from ulter.arrays import first_of
from ulter.bias.label import Label
from ulter.budget import CELL_BUDGET
from ulter.logs.log import ClickLog
from ulter.ranking.learners.boosting import start_booster, stored_trees
from ulter.ranking.model.inputs import InputReader
from ulter.scoring import Input, Tree

MOST_CELLS = CELL_BUDGET
ROUNDS = 200


def position_trees(
    log: ClickLog, inputs: list[Input], label: Label, half_life_days: float | None, seed: int
) -> list[Tree]:
    """Trees for the log-odds of a click. Position gets trees of its own, which are then dropped."""
    log = log.sample(MOST_CELLS // max(len(inputs), 20))
    every_row = log.rows()
    rows = every_row.where(every_row.unseen == 0)
    weight = (log.weights * log.recency(half_life_days))[rows.impression]
    candidate = rows.candidate
    # A cell is one candidate at one position.
    key = candidate.astype(np.int64) * 2**15 + rows.position
    cell, cells = pd.factorize(key, sort=True)
    first = first_of(cell, len(cells))
    shown = np.bincount(cell, weight)
    labels = np.bincount(cell, weight * label.of(rows))
    features = InputReader(inputs, log.candidates).of_features(log.features_of(candidate[first]))
    parameters = {
        "objective": "cross_entropy",
        "learning_rate": 0.1,
        "num_leaves": 7,
        "lambda_l2": 30,
        "interaction_constraints": [list(range(len(inputs))), [len(inputs)]],
        "seed": seed,
    }
    rate = np.clip(labels / np.maximum(shown, 1e-300), 0, 1)
    matrix = np.column_stack([features, rows.position[first]])
    booster = start_booster(matrix, parameters, label=rate, weight=shown)
    for _ in range(ROUNDS):
        booster.update()
    return stored_trees(booster, without=len(inputs))
