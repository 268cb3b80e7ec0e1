"""A simulated shop with tastes and sessions, and the same shop with none: true clicks over the first stage's.

python -m benchmarks.personal.tastes [SEEDS]
"""

import sys
import time

import numpy as np
import pandas as pd

import ulter
from benchmarks.common import show
from benchmarks.personal.by_hand import lightgbm_scores, with_features
from benchmarks.personal.shop import CATEGORIES, TasteShop
from ulter.ranking.personal.training import with_tastes

SESSIONS = 8000
NUMBERS = ["price", "rating"]


def one_shop(seed: int, taste: float) -> dict[str, float]:
    shop = TasteShop(seed, taste)
    clicks = shop.browse(shop.visits(SESSIONS))
    log = shop.read(clicks)
    past, _ = log.split()
    bias = ulter.calibrate(past)
    began = time.process_time()
    plain = ulter.train(past, bias, personalise=False)
    trained = time.process_time()
    model = with_tastes(plain, past)  # as `train` does by default
    searched = time.process_time()

    rows = clicks.merge(shop.catalogue(), on="doc_id")
    is_later = (rows["timestamp"] > model.trained_until).to_numpy()
    later = rows[is_later]
    # The engineer is given the true curve, and knows that `anonymous` is nobody.
    rows["visitor"] = rows["user_id"].where(rows["user_id"] != "anonymous", rows["session_id"])
    features = with_features(rows, ["visitor", "session_id"], CATEGORIES, NUMBERS, shop.looked_at)
    features = features.join(rows[["match", *NUMBERS]]).join(rows[["brand", "colour"]].astype("category"))
    features = features.join(rows["tags"].str.get_dummies())
    scores = {
        "ulter, with a history": model.predict(later, history=log),
        "LightGBM, with hand-made features": lightgbm_scores(rows, features, is_later),
        "ulter, with no history": model.predict(later),
        "ulter, with `personalise = false`": plain.predict(later),
        "The true order": later["appeal"].to_numpy(),
    }
    first_stage = shop.true_clicks(later, -later["first_stage_position"]).mean()
    gains = {name: 100 * (shop.true_clicks(later, own).mean() / first_stage - 1) for name, own in scores.items()}
    return gains | {
        "Personal signals kept": len(model.tastes.stored["weights"]) if model.tastes else 0,
        "CPU seconds to train without tastes": trained - began,
        "CPU seconds to look for tastes": searched - trained,
    }


def main(seeds: int) -> None:
    columns = {}
    for name, taste in {"With tastes": 1.0, "With none": 0.0}.items():
        figures = pd.DataFrame([one_shop(seed, taste) for seed in range(seeds)])
        errors = figures.std().fillna(0) / np.sqrt(seeds)
        columns[name] = {row: f"{figures[row].mean():.1f} ± {errors[row]:.1f}" for row in figures}
    show("Gain in true clicks, in percent", pd.DataFrame(columns).reset_index(names="").to_dict("records"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
