"""RankLens's real clicks: NDCG@10 on the latest fifth, from the two plain tables. Its lists are all shuffled.

python -m benchmarks.ranklens
"""

import numpy as np
import pandas as pd

import ulter
from benchmarks.common import DATA, show
from ulter.arrays import offsets_of
from ulter.ranks import ndcg

CLICKS, FEATURES = DATA / "ranklens/clicks.csv.gz", DATA / "ranklens/features.csv"


def main() -> None:
    past, _ = ulter.read_log(CLICKS, FEATURES).split()
    bias = ulter.calibrate(past)
    models = {learner: ulter.train(past, bias, learner) for learner in ("naive", "svm", "auto")}

    # Every later row counts, those of the users whom ulter sets aside too.
    rows = pd.read_csv(CLICKS).merge(pd.read_csv(FEATURES), on="doc_id", how="left")
    later = rows[pd.to_datetime(rows["timestamp"], utc=True) > models["auto"].trained_until]
    later = later.sort_values(["impression_id", "position"])
    offsets = offsets_of(np.bincount(pd.factorize(later["impression_id"])[0]))

    def quality(scores: np.ndarray) -> str:
        return f"{ndcg(scores, later['click'].to_numpy(float), offsets).mean():.3f}"

    table = [{"Order": "Logged, which is random", "Features only": quality(-later["position"].to_numpy(float))}]
    for learner, model in models.items():
        row = {"Order": f"`{learner}`", "Features only": quality(model.predict(later[model.features]))}
        table.append(row | ({"With context": quality(model.predict(later))} if model.context else {}))
    show(f"NDCG@10 on {len(offsets) - 1:,} impressions", table)


if __name__ == "__main__":
    main()
