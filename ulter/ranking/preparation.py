"""Feature preparation: raw inputs to well-scaled columns, in a form that folds into the model.

"quantile" replaces a value by the quantile of its bin, which tames heavy tails and exports exactly
as trees. "standard" is the z-score, which exports as a linear model. Either way a missing value sits
at the centre and gets a flag of its own, and a constant feature gets no column.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit

from ulter.arrays import Array
from ulter.logs.candidates import Candidates
from ulter.sources.schema import normalise
from ulter.sources.tables.feature_columns import level_codes

BINS = 64
MOST_LEVELS = 32
FEWEST_OF_A_LEVEL = 3


def choose_inputs(candidates: Candidates, sample: Array) -> list[dict[str, str]]:
    """Each numeric feature, and the commonest levels of each categorical one. Others count as unseen."""
    inputs: list[dict[str, str]] = []
    for column, name in enumerate(candidates.names):
        if name not in candidates.levels:
            inputs.append({"feature": name})
            continue
        spelt = dict(zip(level_codes(candidates.levels[name]).tolist(), candidates.levels[name], strict=True))
        values = candidates.features[sample, column]
        codes, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(MOST_LEVELS, (counts >= FEWEST_OF_A_LEVEL).sum())]
        inputs += [
            {"feature": name, "level": level} for level in sorted(spelt[code] for code in codes[common].tolist())
        ]
    return inputs


def input_matrix(inputs: list[dict[str, str]], names: list[str], features: Array) -> Array:
    """`scoring.read_inputs`, for features as a log stores them."""
    columns = {normalise(name): column for column, name in enumerate(names)}
    matrix = features.take([columns[normalise(item["feature"])] for item in inputs], axis=1)
    for index, item in enumerate(inputs):
        if "level" in item:
            matrix[:, index] = matrix[:, index] == level_codes([item["level"]])[0]
    return matrix


@dataclass(frozen=True)
class Preparation:
    inputs: list[dict[str, str]]
    shapes: list[dict[str, Any]]  # a term of weight 1 for each input; see `scoring`
    varying: list[int]
    flagged: list[int]

    @classmethod
    def fit(cls, inputs: list[dict[str, str]], sample: Array, kind: str) -> "Preparation":
        shapes, varying, flagged = [], [], []
        for index, column in enumerate(sample.T):
            known = np.sort(column[~np.isnan(column)]).astype(float)
            if len(known) and known[0] < known[-1]:
                varying.append(index)
                shapes.append(_steps(known) if kind == "quantile" else _standard(known))
            else:
                shapes.append(
                    {"edges": [], "values": [0.0]}
                    if kind == "quantile"
                    else {"slope": 0.0, "centre": 0.0, "range": [0.0, 0.0]}
                )
            if 0 < len(known) < len(column):
                flagged.append(index)
        return cls(inputs, shapes, varying, flagged)

    @property
    def width(self) -> int:
        return len(self.varying) + len(self.flagged)

    def transform(self, matrix: Array) -> Array:
        prepared = np.empty((len(matrix), self.width), np.float32)
        shapes = [self.shapes[index] for index in self.varying]
        if shapes and "edges" in shapes[0]:
            edges, values = np.full((2, len(shapes), BINS), np.nan, np.float32)
            for row, shape in enumerate(shapes):
                edges[row, : len(shape["edges"])], values[row, : len(shape["values"])] = (
                    shape["edges"],
                    shape["values"],
                )
            _look_up(matrix, np.array(self.varying), edges, values, prepared)
        else:
            for column, (index, shape) in enumerate(zip(self.varying, shapes, strict=True)):
                prepared[:, column] = np.nan_to_num((matrix[:, index].astype(float) - shape["centre"]) * shape["slope"])
        prepared[:, len(self.varying) :] = np.isnan(matrix[:, self.flagged])
        return prepared

    def terms(self, coef: Array) -> list[dict[str, Any]]:
        """The preparation and the weights as one function of each raw input."""
        weights, missing = np.zeros((2, len(self.shapes)))
        weights[self.varying], missing[self.flagged] = np.split(coef, [len(self.varying)])
        terms = []
        for index, (shape, weight) in enumerate(zip(self.shapes, weights.tolist(), strict=True)):
            term = {**shape, "missing": float(missing[index])}
            if "edges" in shape:
                term["values"] = [weight * value for value in shape["values"]]
            else:
                term["slope"] = float(weight * shape["slope"])
                if index not in self.flagged:
                    # Never missing in training: read it as 0, as an engine's linear model will.
                    term["missing"] = -term["slope"] * term["centre"]
            terms.append(term)
        return terms


@njit(cache=True, nogil=True)
def _look_up(matrix: Array, columns: Array, edges: Array, values: Array, prepared: Array) -> None:
    for row in range(len(matrix)):
        for index, column in enumerate(columns):
            x, passed = matrix[row, column], 0
            for edge in range(edges.shape[1]):  # counting is vectorised, where a search would branch
                passed += edges[index, edge] <= x
            prepared[row, index] = values[index, passed] if x == x else 0.0


def _standard(known: Array) -> dict[str, Any]:
    return {"slope": 1 / known.std(), "centre": float(known.mean()), "range": known[[0, -1]].tolist()}


def _steps(known: Array) -> dict[str, Any]:
    """Bins of about equal counts. `known` is sorted."""
    distinct = np.unique(known)
    marks = np.quantile(known, np.arange(1, BINS) / BINS, method="lower")
    below = distinct[:-1] if len(distinct) <= BINS else np.unique(np.minimum(marks, distinct[-2]))
    above = distinct[np.searchsorted(distinct, below, "right")]
    # An edge halfway between two values seen leaves both clear of it, whatever an engine rounds.
    edges = ((below + above) / 2).astype(np.float32)
    edges = np.where(edges > below, edges, above.astype(np.float32))
    counts = np.bincount(np.searchsorted(edges, known, "right"))
    values = np.cumsum(counts) - counts / 2 - len(known) / 2
    return {"edges": edges.tolist(), "values": (values / np.sqrt(np.average(values**2, weights=counts))).tolist()}
