"""Feature preparation: raw inputs to well-scaled columns, in a form that folds into the model.

"quantile" replaces a value by the quantile of its bin, which tames heavy tails and exports exactly
as trees. "standard" is the z-score, which exports as a linear model. A constant feature gets no column.

A feature that is sometimes missing in training gets a flag, so that being missing has an effect of its
own. One that never is scores, when it is missing later, as its training median.
"""

from dataclasses import dataclass

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.scoring import Input, Term, term_values

BINS = 64
# A value this many times further out than all nearer ones is a stand-in, such as -inf, 1e30 or -9999.
# Heavy tails thin out gradually, and leave no such gap.
SENTINEL_GAP = 100
# Shapes are fitted on a sample. A value outside it counts as at most this many times its range beyond it.
REACH = 3


@dataclass(frozen=True)
class Preparation:
    inputs: list[Input]
    shapes: list[Term]  # a term of weight 1 for each input; see `scoring`
    varying: list[int]
    flagged: list[int]
    medians: list[float]

    @classmethod
    def fit(cls, inputs: list[Input], sample: Array, kind: str) -> "Preparation":
        """`sample` is (rows, inputs). The first-stage position keeps its logarithm's shape, whatever the `kind`."""
        shapes: list[Term] = []
        varying, flagged, medians = [], [], []
        for index, column in enumerate(np.ascontiguousarray(sample.T)):
            known = np.sort(column[~np.isnan(column)]).astype(float)
            medians.append(median(known))
            if len(known) and known[0] < known[-1]:
                varying.append(index)
                shapes.append(
                    _steps(known)
                    if kind == "quantile" and inputs[index].get("view") != "log"
                    else _standard(known)
                )
            else:
                shapes.append(
                    {"edges": [], "values": [0.0]}
                    if kind == "quantile"
                    else {"slope": 0.0, "centre": 0.0, "range": [0.0, 0.0]}
                )
            if 0 < len(known) < len(column):
                flagged.append(index)
        return cls(inputs, shapes, varying, flagged, medians)

    @property
    def width(self) -> int:
        return len(self.varying) + len(self.flagged)

    def transform(self, matrix: Array) -> Array:
        prepared = np.empty((len(matrix), self.width), np.float32)
        shapes, varying = (
            [self.shapes[index] for index in self.varying],
            np.array(self.varying, np.int64),
        )
        stepped = np.flatnonzero(["edges" in shape for shape in shapes])
        edges, values = np.full((2, len(stepped), BINS), np.nan, np.float32)
        for row, shape in enumerate(shapes[column] for column in stepped):
            edges[row, : len(shape["edges"])] = shape["edges"]
            values[row, : len(shape["values"])] = shape["values"]
        _look_up(matrix, varying[stepped], edges, values, prepared, stepped)
        for column, (index, shape) in enumerate(zip(self.varying, shapes, strict=True)):
            if "slope" in shape:
                low, high = shape["range"]
                x = (
                    matrix[:, index]
                    .astype(float)
                    .clip(low - REACH * (high - low), high + REACH * (high - low))
                )
                prepared[:, column] = np.nan_to_num((x - shape["centre"]) * shape["slope"])
        prepared[:, len(self.varying) :] = np.isnan(matrix[:, self.flagged])
        return prepared

    def terms(self, coef: Array) -> list[Term]:
        """The preparation and the weights as one function of each raw input."""
        weights, missing = np.zeros((2, len(self.shapes)))
        weights[self.varying], missing[self.flagged] = np.split(coef, [len(self.varying)])
        terms = []
        for index, (shape, weight) in enumerate(zip(self.shapes, weights.tolist(), strict=True)):
            term: Term = {**shape, "missing": float(missing[index])}
            if "edges" in shape:
                term["values"] = [weight * value for value in shape["values"]]
            else:
                term["slope"] = float(weight * shape["slope"])
            if index not in self.flagged:
                term["missing"] = float(term_values(term, np.array([self.medians[index]]))[0])
            terms.append(term)
        return terms


def median(column: Array) -> float:
    """The lower median, which is a value that occurs. It is 0 if all are missing."""
    known = column[~np.isnan(column)]
    return float(np.quantile(known, 0.5, method="lower")) if len(known) else 0.0


@kernel()
def _look_up(
    matrix: Array, columns: Array, edges: Array, values: Array, prepared: Array, places: Array
) -> None:
    for row in range(len(matrix)):
        for index, column in enumerate(columns):
            x, passed = matrix[row, column], 0
            for edge in range(
                edges.shape[1]
            ):  # counting is vectorised, where a search would branch
                passed += edges[index, edge] <= x
            prepared[row, places[index]] = values[index, passed] if x == x else 0.0


def _standard(known: Array) -> Term:
    """The z-score. `known` is sorted.

    A line through a sentinel would be flat over every real value. A feature with one gets steps that
    follow the z-score of its real values, and level off just beyond them.
    """
    real = _without_sentinels(known)
    if len(real) == len(known):
        return {
            "slope": 1 / known.std(),
            "centre": float(known.mean()),
            "range": known[[0, -1]].tolist(),
        }
    held = known.clip(real[0] - real.std(), real[-1] + real.std())
    edges = _steps(known)["edges"]
    bins = np.searchsorted(edges, known, "right")
    means = np.bincount(bins, held) / np.bincount(bins)
    return {"edges": edges, "values": ((means - held.mean()) / held.std()).tolist()}


def _without_sentinels(known: Array) -> Array:
    """Each distinct value counts once, so a sentinel stands out however many rows hold it."""
    distinct = np.unique(known)
    centre = median(distinct)
    distances = np.sort(np.abs(distinct - centre))
    outer = distances[max((len(distances) - 1) // 2, 1) :]
    gaps = np.flatnonzero(outer[1:] > SENTINEL_GAP * outer[:-1])
    return known[np.abs(known - centre) <= outer[gaps[0]]] if len(gaps) else known


def _steps(known: Array) -> Term:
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
    return {
        "edges": edges.tolist(),
        "values": (values / np.sqrt(np.average(values**2, weights=counts))).tolist(),
    }
