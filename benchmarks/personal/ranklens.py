"""RankLens's real clicks: NDCG@10 on the latest fifth, beside LightGBM with features made by hand.

python -m benchmarks.personal.ranklens [--earlier]

With --earlier the latest fifth is left out, and the latest quarter of the rest is judged. The design was chosen so.
"""

import gzip
import json
import sys

import numpy as np
import pandas as pd

import ulter
from benchmarks.common import DATA, show
from benchmarks.personal.by_hand import lightgbm_scores, with_features
from ulter.arrays import offsets_of
from ulter.logs.log import ClickLog
from ulter.ranks import ndcg

FOLDER = DATA / "ranklens"
CATEGORIES = ["genres", "tags", "actors", "director"]
NUMBERS = ["popularity", "vote_avg", "vote_cnt", "budget", "runtime", "release_date"]
PEER = "LightGBM, with hand-made features"


def films() -> pd.DataFrame:
    """The plain feature table has only numbers, so the categories come from the item events."""
    with gzip.open(FOLDER / "events.jsonl.gz", "rt") as lines:
        items = [event for event in map(json.loads, lines) if event["event"] == "item"]
    rows = [{"doc_id": int(item["item"])} | {own["name"]: own["value"] for own in item["fields"]} for item in items]
    table = pd.DataFrame(rows).drop_duplicates("doc_id", keep="last")[["doc_id", *NUMBERS, *CATEGORIES]]
    for name in CATEGORIES:
        table[name] = table[name].map(lambda cell: "|".join(cell) or None if isinstance(cell, list) else cell)
    return table


def main(*, earlier: bool) -> None:
    catalogue = films()
    clicks = FOLDER / "clicks.csv.gz"
    events = FOLDER / "events.jsonl.gz"
    logs = {
        "from events": ulter.read_log(events, format="metarank", categorical=CATEGORIES, intervention="shuffle"),
        "from tables": ulter.read_log(clicks, catalogue, categorical=CATEGORIES),
        "from tables with no category": ulter.read_log(clicks, FOLDER / "features.csv"),
    }
    # Every later row counts, those of the users whom ulter sets aside too.
    rows = pd.read_csv(clicks, parse_dates=["timestamp"]).merge(catalogue, on="doc_id", how="left")
    rows = rows.sort_values(["timestamp", "impression_id", "position"], ignore_index=True)
    rows = rows.assign(first_stage_position=rows["position"], session_id=rows["user_id"], relevancy=0.0)

    def parts(log: ClickLog) -> tuple[ClickLog, ClickLog]:
        past, recent = log.split()
        return past.split(0.25) if earlier else (past, recent)

    past, recent = parts(logs["from tables"])
    if earlier:
        rows = rows[rows["timestamp"] <= pd.Timestamp(recent.times.max(), unit="us", tz="UTC")]
    is_later = (rows["timestamp"] > pd.Timestamp(past.times.max(), unit="us", tz="UTC")).to_numpy()
    later = rows[is_later]

    scores = {"The logged order, which is random": -later["position"].to_numpy(float)}
    by_position = rows[~is_later].groupby("position")["click"].mean().to_numpy()
    for name, categories in {PEER: CATEGORIES, "The same, with no category": []}.items():
        features = with_features(rows, ["user_id"], categories, NUMBERS, by_position).join(rows[NUMBERS])
        scores[name] = lightgbm_scores(rows, features, is_later)
    for name, log in logs.items():
        past, _ = parts(log)
        model = ulter.train(past, ulter.calibrate(past))
        scores[f"ulter, {name}"] = model.predict(later, history=log)
        if name == "from events":
            scores["ulter, with no history"] = model.predict(later)
        print(name, list(model.tastes.stored["weights"]) if model.tastes else None)

    offsets = offsets_of(np.bincount(pd.factorize(later["impression_id"])[0]))
    quality = pd.DataFrame({name: ndcg(own, later["click"].to_numpy(float), offsets) for name, own in scores.items()})
    by_page = later.groupby("impression_id", sort=False).agg(user=("user_id", "first"), clicks=("click", "sum"))
    user = by_page.loc[by_page["clicks"] > 0, "user"].to_numpy()
    table = []
    for name in quality:
        lead = quality[name] - quality[PEER]
        error = np.linalg.norm((lead - lead.mean()).groupby(user).sum()) / len(lead)
        over = "" if name == PEER else f"{lead.mean():+.3f} ± {error:.3f}"
        table.append({"Order": name, "NDCG@10": f"{quality[name].mean():.4f}", "Over LightGBM": over})
    show(f"{len(quality):,} pages with a click", table)


if __name__ == "__main__":
    main(earlier="--earlier" in sys.argv)
