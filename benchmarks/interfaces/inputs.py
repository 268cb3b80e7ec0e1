"""The files that the cases read: a simulated shop with a category, missing values, two devices and orders."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import lightgbm
import mlflow.lightgbm
import numpy as np
import pandas as pd

import ulter
from ulter.ops.workspace import Workspace
from ulter.simulation import Users, simulate, synthetic_corpus
from ulter.sources.letor import Judgments

DAYS = 14
FEATURES = 20
SETTINGS = 'categorical = ["brand"]\n'


def write_inputs(folder: Path, pages: int) -> None:
    """Make `folder` a workspace with a log of this many pages, and put the other inputs beside it."""
    start = (datetime.now(UTC) - timedelta(days=DAYS + 1)).date().isoformat()
    corpus = synthetic_corpus(pages // 10, 10, FEATURES, seed=7)
    users = {"phone": Users(eta=1.2, conversion=0.1), "desktop": Users(eta=0.8, conversion=0.1)}
    clicks = simulate(
        corpus, pages, users=users, designs={"swap": 0.3}, skew=0.5, people=pages // 3, start=start, days=DAYS, seed=7
    )
    features = _untidy_features(corpus)

    Workspace.create(folder, SETTINGS)
    for day, rows in clicks.groupby(clicks["timestamp"].dt.date):
        rows.to_parquet(folder / f"data/clicks/{day}.parquet")
    features.to_parquet(folder / "data/features/features.parquet")

    shown = clicks.head(len(clicks) // 4).merge(features, on=["query_id", "doc_id"])
    shown.to_parquet(folder / "shown.parquet")
    to_score = shown[["impression_id", *features.columns]].assign(first_stage_position=shown["original_position"])
    to_score.to_parquet(folder / "rows.parquet")
    arm = np.where(pd.factorize(clicks["user_id"])[0] % 2, "champion", "challenger")
    clicks.assign(arm=arm).to_parquet(folder / "test.parquet")

    _write_letor(folder / "graded.txt", corpus)
    _write_database(folder / "pulling", clicks, start)
    _write_models(folder, corpus)


def _untidy_features(corpus: Judgments) -> pd.DataFrame:
    rng = np.random.default_rng(7)
    features = corpus.frame()
    features["f2"] = features["f2"].mask(rng.random(len(features)) < 0.1)
    features["brand"] = np.char.add("brand ", (rng.zipf(1.5, len(features)) % 200).astype(str))
    return features


def _write_letor(path: Path, corpus: Judgments) -> None:
    with path.open("w") as file:
        for grade, query, values in zip(corpus.grades, corpus.query, corpus.features.tolist(), strict=True):
            features = " ".join(f"{index}:{value}" for index, value in enumerate(values, 1))
            file.write(f"{grade:.0f} qid:{query + 1} {features}\n")


def _write_database(folder: Path, clicks: pd.DataFrame, start: str) -> None:
    """An empty workspace, whose source is a SQLite file with the log."""
    database = folder / "shop.db"
    source = [
        "[source]",
        f"address = 'sqlite:///{database}'",
        "query = 'SELECT * FROM clicks WHERE timestamp >= :start AND timestamp < :end'",
        f"since = {start}",
    ]
    Workspace.create(folder, "\n".join(source))
    with closing(sqlite3.connect(database)) as connection:
        clicks.to_sql("clicks", connection, index=False)


def _write_models(folder: Path, corpus: Judgments) -> None:
    """One of ulter's, from the log's past, and one that was made outside it."""
    log = ulter.read_log(folder / "data/clicks", folder / "data/features", categorical=["brand"])
    past, _ = log.split()
    ulter.train(past, ulter.calibrate(past)).save(folder / "ranker.json")

    graded = lightgbm.Dataset(corpus.frame()[corpus.names], corpus.grades)
    booster = lightgbm.train({"verbosity": -1, "num_threads": 1}, graded, 30)
    mlflow.lightgbm.save_model(booster, folder / "outside", pip_requirements=["lightgbm"])
