"""What a good engineer would build for a site's log without ulter. Each peer gives scores for every setting tried."""

from collections.abc import Callable, Sequence

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy.optimize import isotonic_regression

import ulter
from benchmarks.peers import Shown
from benchmarks.site import Site
from ulter.arrays import Array
from ulter.simulation.mishaps import rows_in

# By tree size, the learning rate. The largest trees are for remembering queries, which a higher rate hastens.
RATES = {7: 0.1, 31: 0.1, 127: 0.2}
LEAVES = tuple(RATES)
ROUNDS = (10, 25, 50, 100)
STRENGTHS = (0.5, 1, 2, 4, 8, 16)  # of a click-rate table's prior, in impressions at the top

# Takes the site, its log, a size and some lengths; gives the scores of the site's page for each length.
Peer = Callable[[Site, pd.DataFrame, int, Sequence[float]], dict[float, Array]]


def with_rank(site: Site) -> Array:
    return np.column_stack([site.page.features, site.rank]).astype(np.float32)


def lambdamart(X: Array, shown: Shown, leaves: int, rounds: float) -> lightgbm.Booster:
    common = {"objective": "lambdarank", "num_threads": 1, "verbosity": -1, "force_col_wise": True}
    data = lightgbm.Dataset(X, shown.click, group=np.bincount(shown.impression), position=shown.position, params=common)
    return lightgbm.train({**common, "num_leaves": leaves, "learning_rate": RATES[leaves]}, data, int(rounds))


def _by_rounds(X: Array, shown: Shown, page: Array, leaves: int, rounds: Sequence[float]) -> dict[float, Array]:
    booster = lambdamart(X, shown, leaves, max(rounds))
    return {count: np.asarray(booster.predict(page, num_iteration=int(count), num_threads=1)) for count in rounds}


def plain_lightgbm(site: Site, log: pd.DataFrame, leaves: int, rounds: Sequence[float]) -> dict[float, Array]:
    page, shown = with_rank(site), Shown.of(log, site.page)
    return _by_rounds(page[shown.result], shown, page, leaves, rounds)


def plain_xgboost(site: Site, log: pd.DataFrame, leaves: int, rounds: Sequence[float]) -> dict[float, Array]:
    page, shown = with_rank(site), Shown.of(log, site.page)
    parameters = {
        "objective": "rank:ndcg",
        "lambdarank_unbiased": True,
        "lambdarank_pair_method": "topk",
        "lambdarank_num_pair_per_sample": 10,
        "max_depth": int(np.log2(leaves + 1)),
        "eta": RATES[leaves],
        "nthread": 1,
    }
    data = xgboost.QuantileDMatrix(page[shown.result], shown.click, qid=shown.impression, nthread=1)
    booster = xgboost.train(parameters, data, int(max(rounds)))
    return {count: booster.inplace_predict(page, iteration_range=(0, int(count))) for count in rounds}


def _exposure(log: pd.DataFrame) -> Array:
    """The hand-made peers get ulter's own curve."""
    return ulter.calibrate(ulter.read_log(log, segments=[]), trust=False).at(log["position"].to_numpy()).alpha[0]


def handmade_lightgbm(site: Site, log: pd.DataFrame, leaves: int, rounds: Sequence[float]) -> dict[float, Array]:
    """With each feature's rank in its list, and debiased click rates from earlier impressions only."""
    result, query = rows_in(site.page, log), site.page.query
    doc = pd.factorize(site.page.doc_ids)[0]
    evidence = pd.DataFrame({"clicks": log["click"].to_numpy(float), "exposure": _exposure(log)})
    mean = evidence["clicks"].sum() / evidence["exposure"].sum()

    def rates(sums: pd.DataFrame, lists: Array) -> list[Array]:
        rate = (sums["clicks"] + 2 * mean) / (sums["exposure"] + 2)
        return [rate, sums["exposure"], rate - rate.groupby(lists).transform("mean")]

    then, now = [], []
    for of_page in (np.arange(len(doc)), doc):  # by query and result, and by result
        groups = evidence.groupby(of_page[result])
        then += rates(groups.cumsum() - evidence, log["impression_id"].cat.codes.to_numpy())
        now += rates(groups.sum().reindex(of_page, fill_value=0).reset_index(drop=True), query)
    list_ranks = pd.DataFrame(site.page.features).groupby(query).rank(pct=True).to_numpy(np.float32)
    fixed, shown = np.column_stack([with_rank(site), list_ranks]), Shown.of(log, site.page)
    clicked = (log.groupby("impression_id", observed=True)["click"].transform("max") > 0).to_numpy()
    X = np.column_stack([fixed[shown.result], np.column_stack(then)[clicked].astype(np.float32)])
    return _by_rounds(X, shown, np.column_stack([fixed, *now]).astype(np.float32), leaves, rounds)


def click_rate_table(site: Site, log: pd.DataFrame, _: int, strengths: Sequence[float]) -> dict[float, Array]:
    """Debiased click rates, shrunk toward the mean rate of the incumbent's rank, which also breaks ties."""
    result, exposure = rows_in(site.page, log), _exposure(log)
    clicks, seen = (np.bincount(result, column, len(site.rank)) for column in (log["click"], exposure))
    weight = seen / (seen + 4)
    by_rank = np.bincount(site.rank, weight * clicks / np.maximum(seen, 1e-9))[1:] / np.bincount(site.rank, weight)[1:]
    prior = isotonic_regression(by_rank, increasing=False).x[site.rank - 1] - 1e-6 * site.rank
    return {strength: (clicks + strength * prior) / (seen + strength) for strength in strengths}


# Each peer, with the sizes and the lengths that it tries.
PEERS: dict[str, tuple[Peer, Sequence[int], Sequence[float]]] = {
    "LightGBM": (plain_lightgbm, LEAVES, ROUNDS),
    "XGBoost": (plain_xgboost, LEAVES, ROUNDS),
    "Hand-made LightGBM": (handmade_lightgbm, LEAVES[:2], ROUNDS),
    "Click-rate table": (click_rate_table, (0,), STRENGTHS),
}
