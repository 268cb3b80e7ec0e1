"""Feature preparation: raw inputs to well-scaled columns, in a form that folds into the model.

"quantile" replaces a value by the quantile of its bin, which tames heavy tails and exports exactly
as trees. "normal" has the same bins, spaced as a normal distribution's quantiles are, which tells the best from the
merely good. "standard" is the z-score, which exports as a linear model. A constant feature gets no column.

A feature that is sometimes missing in training gets a flag, so that being missing has an effect of its
own. One that never is scores, when it is missing later, as its training median.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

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
    """How raw inputs become columns. Each input in `varying` has one, and each in `flagged` a flag for missing."""

    inputs: list[Input]
    shapes: list[Term]  # a term of weight 1 for each input; see `scoring`
    varying: list[int]
    flagged: list[int]
    medians: list[float]

    @classmethod
    def fit(cls, inputs: list[Input], sample: Array, kind: str) -> "Preparation":
        """`sample` is (rows, inputs). The first-stage position keeps its logarithm's shape, whatever the `kind`."""
        shapes: list[Term] = []
        varying = []
        flagged = []
        medians = []
        for index, column in enumerate(np.ascontiguousarray(sample.T)):
            known = np.sort(column[~np.isnan(column)]).astype(float)
            medians.append(median(known))
            if len(known) and known[0] < known[-1]:
                varying.append(index)
                if kind == "standard" or inputs[index].get("view") == "log":
                    shapes.append(_standard(known))
                else:
                    shapes.append(_steps(known, as_normal=kind == "normal"))
            else:
                shapes.append(_constant(kind))
            if 0 < len(known) < len(column):
                flagged.append(index)
        return cls(inputs, shapes, varying, flagged, medians)

    @property
    def width(self) -> int:
        return len(self.varying) + len(self.flagged)

    def transform(self, matrix: Array) -> Array:
        """(rows, prepared columns), from the raw inputs."""
        prepared = np.empty((len(matrix), self.width), np.float32)
        shapes = [self.shapes[index] for index in self.varying]
        varying = np.array(self.varying, np.int64)
        stepped = np.flatnonzero(["edges" in shape for shape in shapes])
        edges, values = np.full((2, len(stepped), BINS), np.nan, np.float32)
        for row, shape in enumerate(shapes[column] for column in stepped):
            edges[row, : len(shape["edges"])] = shape["edges"]
            values[row, : len(shape["values"])] = shape["values"]
        _look_up(matrix, varying[stepped], edges, values, prepared, stepped)
        for column, (index, shape) in enumerate(zip(self.varying, shapes, strict=True)):
            if "slope" in shape:
                low, high = shape["range"]
                margin = REACH * (high - low)
                x = matrix[:, index].astype(float).clip(low - margin, high + margin)
                z_score = (x - shape["centre"]) * shape["slope"]
                prepared[:, column] = np.nan_to_num(z_score)
        prepared[:, len(self.varying) :] = np.isnan(matrix[:, self.flagged])
        return prepared

    def terms(self, coef: Array) -> list[Term]:
        """The preparation and the weights as one function of each raw input."""
        weights, missing = np.zeros((2, len(self.shapes)))
        weights[self.varying] = coef[: len(self.varying)]
        missing[self.flagged] = coef[len(self.varying) :]
        terms = []
        for index, (shape, weight) in enumerate(zip(self.shapes, weights.tolist(), strict=True)):
            term: Term = {**shape, "missing": float(missing[index])}
            if "edges" in shape:
                term["values"] = [weight * value for value in shape["values"]]
            else:
                term["slope"] = float(weight * shape["slope"])
            if index not in self.flagged:
                at_median = term_values(term, np.array([self.medians[index]]))
                term["missing"] = float(at_median[0])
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
    """Fill these `places` of `prepared` with the step that each of these `columns` is on; 0 for a missing value."""
    for row in range(len(matrix)):
        for index, column in enumerate(columns):
            x = matrix[row, column]
            passed = 0
            # Counting is vectorised, where a search would branch.
            for edge in range(edges.shape[1]):
                passed += edges[index, edge] <= x
            prepared[row, places[index]] = 0.0 if np.isnan(x) else values[index, passed]


def _constant(kind: str) -> Term:
    """A term that is 0 for every value."""
    if kind == "standard":
        return {"slope": 0.0, "centre": 0.0, "range": [0.0, 0.0]}
    return {"edges": [], "values": [0.0]}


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
    margin = real.std()
    held = known.clip(real[0] - margin, real[-1] + margin)
    edges = _steps(known)["edges"]
    bins = np.searchsorted(edges, known, "right")
    means = np.bincount(bins, held) / np.bincount(bins)
    z_scores = (means - held.mean()) / held.std()
    return {"edges": edges, "values": z_scores.tolist()}


def _without_sentinels(known: Array) -> Array:
    """Each distinct value counts once, so a sentinel stands out however many rows hold it."""
    distinct = np.unique(known)
    centre = median(distinct)
    distances = np.sort(np.abs(distinct - centre))
    outer = distances[max((len(distances) - 1) // 2, 1) :]
    gaps = np.flatnonzero(outer[1:] > SENTINEL_GAP * outer[:-1])
    if not len(gaps):
        return known
    farthest_real = outer[gaps[0]]
    return known[np.abs(known - centre) <= farthest_real]


def _steps(known: Array, *, as_normal: bool = False) -> Term:
    """Bins of about equal counts. `known` is sorted."""
    distinct = np.unique(known)
    if len(distinct) <= BINS:
        below = distinct[:-1]
    else:
        marks = np.quantile(known, np.arange(1, BINS) / BINS, method="lower")
        below = np.unique(np.minimum(marks, distinct[-2]))
    above = distinct[np.searchsorted(distinct, below, "right")]
    # An edge halfway between two values seen leaves both clear of it, whatever an engine rounds.
    edges = ((below + above) / 2).astype(np.float32)
    edges = np.where(edges > below, edges, above.astype(np.float32))
    counts = np.bincount(np.searchsorted(edges, known, "right"))
    values = np.cumsum(counts) - counts / 2 - len(known) / 2
    if as_normal:
        values = ndtri(0.5 + values / len(known))
        values -= np.average(values, weights=counts)
    spread = np.sqrt(np.average(values**2, weights=counts))
    return {"edges": edges.tolist(), "values": (values / spread).tolist()}
