"""Propensity SVM-Rank as a scikit-learn estimator."""

from functools import partial
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ulter.arrays import Array, offsets_of
from ulter.errors import DataError, SettingsError
from ulter.ranking.svm.shards import Matrix, make_shards, on_threads
from ulter.ranking.svm.solver import solve
from ulter.ranks import value_of_rank


class PropensitySVMRank(BaseEstimator):
    """Joachims, Swaminathan and Schnabel, "Unbiased Learning-to-Rank with Biased Feedback" (2017).

    With n clicks, where click j fell on the row x_j and was examined with propensity q_j:

        minimise |w|^2 / 2 + C / n sum_j 1 / max(q_j, clip) sum_y max(0, 1 - w.(x_j - x_y))

    and y runs over the other rows with the same qid, clicked or not.

    Args:
        C: the weight of the loss.
        tol: stop once the duality gap, relative to the objective, is at most this.
        clip: the least propensity; 1 gives naive SVM-Rank.
        max_iter: the most Newton steps. Running out of them gives a ConvergenceWarning.
        warm_start: begin from the previous fit's weights.
        n_jobs: threads; all cores by default. The result does not depend on it.

    Attributes:
        coef_, objective_, duality_gap_, and n_iter_ (passes over X).
    """

    # With metadata routing on, scikit-learn's searches pass these on without being asked.
    __metadata_request__fit: ClassVar = {"qid": True, "propensity": True}
    __metadata_request__score: ClassVar = {"qid": True, "propensity": True}

    def __init__(
        self,
        C: float = 1.0,
        tol: float = 1e-3,
        *,
        clip: float = 0.0,
        max_iter: int = 500,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.C = C
        self.tol = tol
        self.clip = clip
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs

    def fit(
        self,
        X: ArrayLike | Matrix,
        y: ArrayLike,
        qid: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
    ) -> Self:
        """X is (rows, features), dense or sparse; y counts each row's clicks; qid may be unsorted.

        `propensity` matters only on clicked rows. Without it, every click has weight 1.
        """
        if not (self.C > 0 and self.tol > 0 and 0 <= self.clip <= 1):
            raise SettingsError("C and tol must be positive, and clip between 0 and 1.")
        if qid is None:
            raise DataError("fit needs qid, which says which rows were shown together.")
        matrix = self._checked(X, reset=True)
        size, width = matrix.shape
        clicks, examined = _feedback(y, propensity, size, self.clip)
        weight = self.C / clicks.sum() * clicks / examined
        del clicks, examined  # each is as long as X
        rows, offsets = _lists(_column(qid, "qid", size, None))
        if rows is None:
            rows = np.arange(size)
        else:
            weight = weight[rows]

        start = getattr(self, "coef_", None) if self.warm_start else None
        if start is not None and len(start) != width:
            start = None
        threads = None if self.n_jobs == -1 else self.n_jobs
        solution = solve(
            make_shards(matrix, rows, offsets, weight),
            width,
            tol=self.tol,
            max_iter=self.max_iter,
            start=start,
            placement=partial(on_threads, threads=threads),
        )
        self.coef_ = solution.coef
        self.objective_ = solution.objective
        self.duality_gap_ = solution.gap
        self.n_iter_ = solution.passes
        return self

    def predict(self, X: ArrayLike | Matrix) -> Array:
        """One score a row; higher ranks first."""
        check_is_fitted(self)
        scores = np.asarray(self._checked(X, reset=False) @ self.coef_)
        if not np.isfinite(scores).all():
            raise DataError("X holds NaN or infinity.")
        return scores

    decision_function = predict

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        qid: ArrayLike | None = None,
        propensity: ArrayLike | None = None,
    ) -> float:
        """Minus the mean rank of the clicked rows, each weighted by 1 / propensity. The best possible is -1.

        That is the paper's risk, divided by the sum of the weights. `clip` plays no part, so it can be tuned by this.
        """
        if qid is None:
            raise DataError(
                "score needs qid, which says which rows were shown together. For a scikit-learn search to pass it on, "
                "call sklearn.set_config(enable_metadata_routing=True)."
            )
        scores = self.predict(X)
        clicks, examined = _feedback(y, propensity, len(scores), clip=0.0)
        weight = clicks / examined
        rows, offsets = _lists(_column(qid, "qid", len(scores), None))
        if rows is not None:
            scores = scores[rows]
            weight = weight[rows]
        longest = np.diff(offsets).max()
        ranks = value_of_rank(scores, offsets, np.arange(1.0, longest + 1))
        return -float(np.average(ranks, weights=weight))

    def _checked(self, X: ArrayLike | Matrix, *, reset: bool) -> Matrix:
        try:
            # NaN shows in the solver's first sums, which saves a pass over X.
            return validate_data(
                self,
                X,
                reset=reset,
                accept_sparse="csr",
                dtype=[np.float64, np.float32],
                order="C",
                ensure_all_finite=False,
            )
        except ValueError as error:
            raise DataError(str(error)) from error

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags


def _feedback(
    y: ArrayLike, propensity: ArrayLike | None, rows: int, clip: float
) -> tuple[Array, Array]:
    """Each row's clicks and its propensity, checked. A row with no click gets a propensity of 1."""
    clicks = _column(y, "clicks", rows, float)
    if not (clicks.min() >= 0 and 0 < clicks.sum() < np.inf):
        raise DataError(
            "clicks must be counts, none negative or missing, and at least one above 0."
        )
    if propensity is None:
        return clicks, np.ones(rows)
    clipped = np.maximum(_column(propensity, "propensity", rows, float), clip)
    examined = np.where(clicks > 0, clipped, 1.0)
    unusable = np.count_nonzero(~((examined > 0) & np.isfinite(examined)))
    if unusable:
        raise DataError(
            f"propensity must be positive on every clicked row, and is not on {unusable:,}."
        )
    return clicks, examined


def _column(values: ArrayLike, name: str, size: int, dtype: type[float] | None) -> Array:
    """The values as an array, checked to have one for each row."""
    column = np.asarray(values, dtype)
    if column.shape != (size,):
        raise DataError(f"{name} has the shape {column.shape}, and X has {size:,} rows.")
    return column


def _lists(qid: Array) -> tuple[Array | None, Array]:
    """The order that groups rows by list (None if they already are), and where each list starts."""
    is_integer = qid.dtype.kind in "iu"
    if is_integer and (qid[1:] >= qid[:-1]).all():
        starts = np.flatnonzero(qid[1:] != qid[:-1]) + 1
        return None, np.concatenate([[0], starts, [len(qid)]])
    codes = pd.factorize(qid)[0]
    if codes.min() < 0:
        raise DataError("qid is missing on some rows.")
    return np.argsort(codes, kind="stable"), offsets_of(np.bincount(codes))
