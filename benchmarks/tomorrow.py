"""Tomorrow's traffic: ulter against the ranker in place, and against what a team could build. Clicks are simulated.

python -m benchmarks.tomorrow [SEEDS] [peers]

`peers` only fills the peers' cache, which takes most of the time.
"""

import hashlib
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import show
from benchmarks.peers import CACHE
from benchmarks.site import INCUMBENTS, site
from benchmarks.site_peers import PEERS

SETS = ("mq2007", "mq2008")
# By impressions, the seeds on which each peer's settings are chosen, by their true quality.
TUNING_SEEDS = {4000: (100, 101), 40_000: (100,)}
Cell = tuple[str, str, int]  # the graded set, the incumbent, the impressions


def peer_quality(peer: str, cell: Cell, seed: int, size: int, lengths: Sequence[float]) -> list[float]:
    name, kind, impressions = cell
    place, log = site(name, kind, seed), site(name, kind, seed).log(impressions, seed)
    recipe = (lightgbm.__version__, xgboost.__version__, peer, cell, size, [*lengths])
    content = place.rank.tobytes() + log["click"].to_numpy().tobytes()
    path = CACHE / hashlib.sha256(repr(recipe).encode() + content).hexdigest()
    if not path.exists():
        scores = PEERS[peer][0](place, log, size, lengths)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([place.quality(scores[length])["all"] for length in lengths]))
    return list(json.loads(path.read_text()))


def best_setting(peer: str, cell: Cell) -> tuple[int, float]:
    _, sizes, lengths = PEERS[peer]
    tried = [[peer_quality(peer, cell, seed, size, lengths) for seed in TUNING_SEEDS[cell[2]]] for size in sizes]
    size, length = np.unravel_index(np.mean(tried, axis=1).argmax(), (len(sizes), len(lengths)))
    return sizes[size], lengths[length]


def tuned_peer(peer: str, cell: Cell, seeds: range) -> np.ndarray:
    size, length = best_setting(peer, cell)
    return np.array([peer_quality(peer, cell, seed, size, [length])[0] for seed in seeds])


def ours(cell: Cell, seeds: range) -> pd.DataFrame:
    """By seed, the quality of the default model and of the incumbent, on all traffic and on new queries."""
    rows = []
    for seed in seeds:
        place = site(cell[0], cell[1], seed)
        log = ulter.read_log(place.log(cell[2], seed), place.page.frame(), segments=[])
        scores = ulter.train(log, ulter.calibrate(log)).predict(place.frame())
        rows.append([*place.quality(scores).values(), *place.quality(-place.rank).values()])
    return pd.DataFrame(rows, columns=["all", "new", "incumbent", "incumbent on new"])


def paired(difference: Any) -> str:
    return f"{np.mean(difference):+.3f} ± {np.std(difference, ddof=1) / np.sqrt(len(difference)):.3f}"


def main(seeds: range) -> None:
    for name in SETS:
        rows, leads = [], {}
        for impressions, kind in itertools.product(TUNING_SEEDS, INCUMBENTS):
            cell = (name, kind, impressions)
            peers, own = {peer: tuned_peer(peer, cell, seeds) for peer in PEERS}, ours(cell, seeds)
            plain = max(peers["LightGBM"], peers["XGBoost"], key=np.mean)
            handmade = max(peers["Hand-made LightGBM"], peers["Click-rate table"], key=np.mean)
            leads.setdefault(f"{impressions:,} impressions", []).append(own["all"] - plain)
            rows.append(
                {"Impressions": f"{impressions:,}", "Incumbent": f"{kind}, {own['incumbent'].mean():.3f}"}
                | {"ulter": f"{own['all'].mean():.3f}"}
                | {peer: f"{quality.mean():.3f}" for peer, quality in peers.items()}
                | {"Over the better plain peer": paired(own["all"] - plain)}
                | {"Over the better hand-made one": paired(own["all"] - handmade)}
                | {"New queries, over the incumbent": paired(own["new"] - own["incumbent on new"])}
            )
        show(f"{name}, {len(seeds)} seeds", rows)
        show("Over the better plain peer", [{size: paired(np.mean(lead, axis=0)) for size, lead in leads.items()}])


if __name__ == "__main__":
    chosen = range(int(sys.argv[1]) if sys.argv[1:] else 10)
    with threadpool_limits(1):
        if "peers" in sys.argv:
            for size, data_set, ranker, rival in itertools.product(TUNING_SEEDS, SETS, INCUMBENTS, PEERS):
                print(size, data_set, ranker, rival, tuned_peer(rival, (data_set, ranker, size), chosen).mean())
        else:
            main(chosen)
