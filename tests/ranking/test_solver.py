import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from ulter import DataError, PropensitySVMRank
from ulter.ranking.svm.shards import make_shards
from ulter.ranking.svm.solver import solve

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def problem(seed=0, rows=300, width=6, length=10):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, width))
    clicks = rng.poisson(np.exp(X @ rng.standard_normal(width) / np.sqrt(width) - 0.5))
    clicks[0] += 1
    return X, clicks, rng.permutation(np.arange(rows) // length), rng.uniform(0.05, 1, rows)


def pairs(X, weight, qid):
    """Every pair written out: the difference that should reach 1, and its weight."""
    first, second = np.nonzero((qid[:, None] == qid) & (weight != 0)[:, None] & ~np.eye(len(X), dtype=bool))
    return np.sign(weight[first])[:, None] * (X[first] - X[second]), np.abs(weight[first])


def objective(w, differences, weights):
    return w @ w / 2 + weights @ np.maximum(0, 1 - differences @ w)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("C", [0.01, 1, 30])
def test_the_objective_matches_liblinear(seed, C):
    X, clicks, qid, propensity = problem(seed)
    differences, weights = pairs(X, C / clicks.sum() * clicks / propensity, qid)
    sign = np.resize([1, -1], len(weights))
    peer = LinearSVC(loss="hinge", fit_intercept=False, tol=1e-6, max_iter=10**6).fit(
        differences * sign[:, None], sign, sample_weight=weights
    )
    best = objective(peer.coef_[0], differences, weights)
    for tol in (1e-3, 1e-7):
        model = PropensitySVMRank(C=C, tol=tol).fit(X, clicks, qid=qid, propensity=propensity)
        assert model.objective_ == pytest.approx(objective(model.coef_, differences, weights), rel=1e-10)
        assert model.duality_gap_ <= tol
        assert model.objective_ == pytest.approx(best, rel=tol + 1e-6)
        assert model.objective_ * (1 - model.duality_gap_) <= best * (1 + 1e-10)  # the bound is a true bound


@settings(max_examples=30)
@given(seed=st.integers(0, 999), length=st.sampled_from([2, 7, 600]), h=st.sampled_from([0.05, 1.0, 4.0]))
def test_each_sweep_equals_the_pairs_written_out(seed, length, h):
    X, clicks, _, _ = problem(seed, 600, 3)
    weight, w = clicks - 0.4 * (np.arange(600) % 3 > 0), np.array([0.5, -1, 0.2])
    offsets = np.append(np.arange(0, 600, length), 600)
    differences, weights = pairs(X, weight, np.arange(600) // length)
    slope = np.clip((1 - differences @ w) / h + 0.5, 0, 1)
    (shard,) = make_shards(X, np.arange(600), offsets, weight)
    loss, dual, gradient = shard.evaluate(w, h, 1)
    assert (loss + w @ w / 2, dual) == pytest.approx((objective(w, differences, weights), weights @ slope))
    np.testing.assert_allclose(gradient, -(weights * slope) @ differences, rtol=1e-7, atol=1e-7)
    inside = weights * ((slope > 0) & (slope < 1)) / h
    np.testing.assert_allclose(
        shard.curvature(w, h, 1, 10**6), differences.T @ (differences * inside[:, None]), atol=1e-6
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("smallest", [-4, 0])
def test_it_converges_on_raw_features_over_nine_orders_of_magnitude(seed, dtype, smallest):
    X, clicks, qid, propensity = problem(seed, 3000, 10)
    X = np.exp(X) * 10.0 ** np.linspace(smallest, smallest + 9, 10)
    X = np.column_stack([X, X[:, -1], np.full(len(X), 1e9)]).astype(dtype)
    model = PropensitySVMRank().fit(X, clicks, qid=qid, propensity=propensity)
    differences, weights = pairs(X.astype(float), clicks / propensity / clicks.sum(), qid)
    assert model.duality_gap_ <= 1e-3
    assert model.objective_ == pytest.approx(objective(model.coef_, differences, weights), rel=1e-6)


@pytest.mark.parametrize("width", [6, 700])
def test_sparse_input_and_text_qids_give_the_dense_answer(width):
    X, clicks, qid, propensity = problem(width=width)
    X[np.abs(X) < 1] = 0
    dense = PropensitySVMRank(C=0.1, tol=1e-5).fit(X, clicks, qid=qid, propensity=propensity)
    sparse = clone(dense).fit(sp.csc_array(X), clicks, qid=qid.astype(str), propensity=propensity)
    assert sparse.objective_ == pytest.approx(dense.objective_, rel=2e-5)
    np.testing.assert_allclose(sparse.predict(sp.csr_array(X)), dense.predict(X), atol=0.05)


def test_it_works_in_a_pipeline_and_a_clip_of_1_is_naive():
    X, clicks, qid, propensity = problem()
    pipeline = make_pipeline(StandardScaler(), PropensitySVMRank(clip=1))
    pipeline.fit(X, clicks, propensitysvmrank__qid=qid, propensitysvmrank__propensity=propensity)
    naive = PropensitySVMRank().fit(pipeline[0].transform(X), clicks, qid=qid)
    np.testing.assert_allclose(pipeline.predict(X), pipeline[0].transform(X) @ naive.coef_)


def test_threads_do_not_change_the_answer():
    X, clicks, qid, propensity = problem(rows=220_000, width=40)
    one, two = (PropensitySVMRank(n_jobs=n).fit(X, clicks, qid=qid, propensity=propensity).coef_ for n in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_running_out_of_steps_warns():
    X, clicks, qid, propensity = problem()
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        PropensitySVMRank(tol=1e-9, max_iter=1).fit(X, clicks, qid=qid, propensity=propensity)


def test_lists_of_one_leave_nothing_to_learn():
    assert not solve(make_shards(np.ones((3, 2)), np.arange(3), np.arange(4), np.ones(3)), 2).coef.any()


@pytest.mark.parametrize(("part", "value"), [(0, np.nan), (0, np.inf), (1, -1), (3, 0), (3, np.nan)])
def test_bad_input_is_refused(part, value):
    parts = problem()
    parts[part][0] = value
    with pytest.raises(DataError):
        PropensitySVMRank().fit(*parts)


def test_score_is_minus_the_mean_rank_of_clicks_corrected_for_position():
    X, qid = np.array([[3.0], [1.0], [2.0], [5.0], [1.0]]), list("abaab")
    model = PropensitySVMRank(clip=1).fit(X, [0, 0, 0, 1, 0], qid)
    score = model.score(X, [0, 1, 1, 0, 0], qid, propensity=[1, 0.5, 0.25, 1, 1])
    assert score == pytest.approx(-(2 * 1.5 + 4 * 3) / (2 + 4))


def test_a_grid_search_prefers_the_correction_that_is_true():
    rng = np.random.default_rng(0)
    X, qid = rng.standard_normal((20_000, 2)), np.arange(20_000) // 10
    propensity = np.where(X[:, 1] > 0, 1.0, 0.2)  # the second feature only gets a result seen
    clicks = (X[:, 0] > 0.5) & (rng.random(len(X)) < propensity)
    search = GridSearchCV(PropensitySVMRank(), {"clip": [1.0, 0.0]}, cv=GroupKFold(3), error_score="raise")
    with pytest.raises(DataError, match="enable_metadata_routing"):
        search.fit(X, clicks, groups=qid, qid=qid, propensity=propensity)
    with config_context(enable_metadata_routing=True):
        search.fit(X, clicks, groups=qid, qid=qid, propensity=propensity)
    assert search.best_params_ == {"clip": 0.0}
