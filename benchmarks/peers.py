"""LightGBM with `position` and XGBoost with `lambdarank_unbiased`, trained on a simulated log."""

import hashlib
import pickle
import time
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import xgboost

from benchmarks.common import ROOT
from ulter.arrays import Array
from ulter.sources.letor import Judgments

LEAVES = (7, 31)
ROUNDS = (10, 25, 50, 100)
CACHE = ROOT / ".ulter" / "benchmarks" / "peers"


class Shown(NamedTuple):
    """The rows of a log, in the order shown."""

    result: Array  # the row of the graded set
    click: Array
    position: Array

    @classmethod
    def of(cls, log: pd.DataFrame, train: Judgments) -> "Shown":
        # A list with no click has no pair, and so no gradient, in either library.
        log = log[log.groupby("impression_id", observed=True)["click"].transform("max") > 0]
        index = pd.MultiIndex.from_frame(train.frame()[["query_id", "doc_id"]])
        result = index.get_indexer(pd.MultiIndex.from_frame(log[["query_id", "doc_id"]]))
        return cls(result, log["click"].to_numpy(), log["position"].to_numpy())

    @property
    def impression(self) -> Array:
        return np.cumsum(self.position == 1) - 1


class Fitted(NamedTuple):
    scores: dict[int, Array]  # of the test set, by rounds
    seconds: float  # of CPU, without building the data set


def cache_path(peer: str, leaves: int, shown: Shown) -> Path:
    recipe = repr((peer, leaves, ROUNDS, lightgbm.__version__, xgboost.__version__)).encode()
    return CACHE / hashlib.sha256(recipe + shown.result.tobytes() + shown.click.tobytes()).hexdigest()


def fit_peer(peer: str, leaves: int, shown: Shown, train: Judgments, test: Judgments) -> Fitted:
    """The peers take hours in all, so their results are kept by the log's content and their versions."""
    path = cache_path(peer, leaves, shown)
    if not path.exists():
        X = train.features.astype(np.float32)[shown.result]
        fitted = PEERS[peer](X, shown, test.features.astype(np.float32), leaves)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(tuple(fitted)))
    return Fitted(*pickle.loads(path.read_bytes()))


def _lightgbm(X: Array, shown: Shown, test: Array, leaves: int) -> Fitted:
    common = {"objective": "lambdarank", "num_threads": 1, "verbosity": -1, "force_col_wise": True}
    data = lightgbm.Dataset(
        X, shown.click, group=np.bincount(shown.impression), position=shown.position, params=common
    ).construct()
    began = time.process_time()
    booster = lightgbm.train({**common, "num_leaves": leaves}, data, ROUNDS[-1])
    seconds = time.process_time() - began
    return Fitted({rounds: np.asarray(booster.predict(test, num_iteration=rounds)) for rounds in ROUNDS}, seconds)


def _xgboost(X: Array, shown: Shown, test: Array, leaves: int) -> Fitted:
    """XGBoost takes positions from the order of the rows."""
    data = xgboost.QuantileDMatrix(X, shown.click, qid=shown.impression, nthread=1)
    parameters: dict[str, Any] = {
        "objective": "rank:ndcg",
        "lambdarank_unbiased": True,
        "lambdarank_pair_method": "topk",
        "lambdarank_num_pair_per_sample": 10,
        "max_depth": int(np.log2(leaves + 1)),
        "eta": 0.1,
        "nthread": 1,
    }
    began = time.process_time()
    booster = xgboost.train(parameters, data, ROUNDS[-1])
    seconds = time.process_time() - began
    return Fitted({rounds: booster.inplace_predict(test, iteration_range=(0, rounds)) for rounds in ROUNDS}, seconds)


PEERS = {"LightGBM": _lightgbm, "XGBoost": _xgboost}
