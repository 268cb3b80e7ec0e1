"""Propensity SVM-Rank as a scikit-learn estimator."""

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ulter.arrays import Array, offsets_of
from ulter.errors import DataError, SettingsError
from ulter.ranking.svm.shards import make_shards, on_threads
from ulter.ranking.svm.solver import solve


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

    def fit(self, X: Any, y: Any, qid: Any = None, propensity: Any = None) -> Self:
        """X is (rows, features), dense or sparse; y counts each row's clicks; qid may be unsorted.

        `propensity` matters only on clicked rows. Without it, every click has weight 1.
        """
        if not (self.C > 0 and self.tol > 0 and 0 <= self.clip <= 1):
            raise SettingsError("C and tol must be positive, and clip between 0 and 1.")
        if qid is None:
            raise DataError("fit needs qid, which says which rows were shown together.")
        X = self._checked(X, reset=True)
        clicks = _column(y, "clicks", X.shape[0], float)
        if not (clicks.min() >= 0 and 0 < (total := clicks.sum()) < np.inf):
            raise DataError("clicks must be counts, none negative or missing, and at least one above 0.")
        clicked = np.flatnonzero(clicks > 0)
        examined = np.ones(len(clicked))
        if propensity is not None:
            examined = np.maximum(_column(propensity, "propensity", len(clicks), float)[clicked], self.clip)
        if bad := np.count_nonzero(~((examined > 0) & np.isfinite(examined))):
            raise DataError(f"propensity must be positive on every clicked row, and is not on {bad:,}.")
        weight = np.zeros(len(clicks))
        weight[clicked] = self.C / total * clicks[clicked] / examined

        rows, offsets = _lists(_column(qid, "qid", len(clicks), None))
        previous = getattr(self, "coef_", None) if self.warm_start else None
        solution = solve(
            make_shards(
                X, np.arange(len(clicks)) if rows is None else rows, offsets, weight if rows is None else weight[rows]
            ),
            X.shape[1],
            tol=self.tol,
            max_iter=self.max_iter,
            start=previous if previous is not None and len(previous) == X.shape[1] else None,
            placement=partial(on_threads, threads=None if self.n_jobs == -1 else self.n_jobs),
        )
        self.coef_, self.objective_ = solution.coef, solution.objective
        self.duality_gap_, self.n_iter_ = solution.gap, solution.passes
        return self

    def predict(self, X: Any) -> Array:
        """One score a row; higher ranks first."""
        check_is_fitted(self)
        scores = np.asarray(self._checked(X, reset=False) @ self.coef_)
        if not np.isfinite(scores).all():
            raise DataError("X holds NaN or infinity.")
        return scores

    decision_function = predict

    def _checked(self, X: Any, *, reset: bool) -> Any:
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags


def _column(values: Any, name: str, size: int, dtype: Any) -> Array:
    column = np.asarray(values, dtype)
    if column.shape != (size,):
        raise DataError(f"{name} has the shape {column.shape}, and X has {size:,} rows.")
    return column


def _lists(qid: Array) -> tuple[Array | None, Array]:
    """The order that groups rows by list (None if they already are), and where each list starts."""
    if qid.dtype.kind in "iu" and (qid[1:] >= qid[:-1]).all():
        return None, np.concatenate([[0], np.flatnonzero(qid[1:] != qid[:-1]) + 1, [len(qid)]])
    codes = pd.factorize(qid)[0]
    if codes.min() < 0:
        raise DataError("qid is missing on some rows.")
    return np.argsort(codes, kind="stable"), offsets_of(np.bincount(codes))
