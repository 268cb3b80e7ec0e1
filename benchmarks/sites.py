"""The gate and its headline on sites that differ from the click model. All clicks are simulated; see `shop`.

python -m benchmarks.sites [LOGS_PER_ROW] [FIRST_SEED] [WORD...] runs the rows whose names hold a word.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

import ulter
from benchmarks.common import show
from benchmarks.shop import Shop, Visitors
from ulter.config import Settings
from ulter.evaluation.attempts import window_of
from ulter.evaluation.outside import Outside
from ulter.sources.schema import DAY
from ulter.studies import EarlierRuns, Study

HARM = -0.02

Site = Callable[[int], tuple[Shop, pd.DataFrame]]


def plain(visitors: Visitors | None = None, *, error: float = 1.0, swapped: float = 0.1) -> Site:
    def make(seed: int) -> tuple[Shop, pd.DataFrame]:
        shop = Shop(seed, visitors, error=error)
        return shop, shop.browse(swapped=swapped)

    return make


def with_pictures(*, logged: bool) -> Site:
    def make(seed: int) -> tuple[Shop, pd.DataFrame]:
        shop = Shop(seed, error=0.5)
        shop.add_pictures(logged=logged)
        return shop, shop.browse()

    return make


def with_faked_clicks(seed: int) -> tuple[Shop, pd.DataFrame]:
    shop = Shop(seed, error=0.5)
    return shop, shop.with_faked_clicks(shop.browse())


def with_nameless_faked_clicks(seed: int) -> tuple[Shop, pd.DataFrame]:
    """Without ids the fakes cannot be set aside, so only the gate stands in their way."""
    shop, clicks = with_faked_clicks(seed)
    return shop, clicks.drop(columns="user_id")


def with_a_sale(seed: int) -> tuple[Shop, pd.DataFrame]:
    shop = Shop(seed, error=0.2)
    return shop, shop.browse_into_a_sale(times_the_traffic=10)


SITES: dict[str, Site] = {
    "Clean": plain(),
    "Clean, behind a good first stage": plain(error=0.7),
    "Eye-catching results, in a feature": with_pictures(logged=True),
    "Eye-catching results, in no feature": with_pictures(logged=False),
    "Faked clicks": with_faked_clicks,
    "Faked clicks, with no user ids": with_nameless_faked_clicks,
    "A sale in the last three days": with_a_sale,
    "People who stop": plain(Visitors(fall=0.3, leaving=0.9)),
    "One click a page": plain(Visitors(one_click=True)),
    "Trust bias": plain(Visitors(trust=0.4)),
    "A guessed curve": plain(error=2.0, swapped=0),
}


class Night(NamedTuple):
    """`covered` is None if the verdict gave no range."""

    promoted: bool
    true_gain: float
    covered: bool | None


def night(site: Site, seed: int) -> Night:
    """The form that the service would use is the one that counts."""
    shop, clicks = site(seed)
    study = ulter.study(shop.read(clicks))
    verdict = study.verdict.forms["context"]
    served = study.model
    if not verdict.promote:
        study.train()  # the verdict's own model, in place of one that has lost its failed form
    gain = shop.true_gain(shop.order_of(study.model))
    ranges = [change.relative for change in verdict.changes if change.name == "clicks"]
    covered = ranges[0][1] <= gain <= ranges[0][2] if ranges else None
    if study.verdict.promote:
        gain = shop.true_gain(shop.order_of(served))
    return Night(study.verdict.promote, gain, covered)


def row(name: str, seeds: range) -> dict[str, str]:
    nights = [night(SITES[name], seed) for seed in seeds]
    ranges = [one.covered for one in nights if one.covered is not None]
    return {
        "Site": name,
        "True gain": f"{np.mean([one.true_gain for one in nights]):+.1%}",
        "Promoted": f"{np.mean([one.promoted for one in nights]):.0%}",
        "Promoted, losing 2% or more": f"{np.mean([one.promoted and one.true_gain <= HARM for one in nights]):.0%}",
        "A range is given": f"{len(ranges) / len(nights):.0%}",
        "It holds the truth": f"{np.mean(ranges):.0%}" if ranges else "",
    }


def named_losers(seed: int) -> list[bool]:
    """Whether each query that is named as a loser truly loses. The model suits all but a tenth of 500 queries."""
    shop = Shop(seed, queries=500)
    is_harmed = shop.rng.random((shop.shape[0], 1)) < 0.1
    for name in ("match", "rating"):
        shop.features[name] = np.where(is_harmed, -shop.features[name], shop.features[name])
    study = ulter.study(shop.read(shop.browse(150_000)), context=False)
    gains = shop.gain_by_query(shop.order_of(study.model))
    return [gains[int(loser.query)] < 0 for loser in study.verdict.losers]


def thirty_nights(seed: int) -> list[bool]:
    """Each night's verdict on a ranker that is exactly as good as the first stage, as the log grows by a day."""
    shop = Shop(seed)
    log = shop.read(shop.browse(37 * 750, days=37))
    scores = shop.scores_of_an_equal_ranker()
    equal = Outside(lambda rows: scores[rows["doc_id"].astype(int)], ["doc_id"])
    settings = Settings()
    windows: list[str] = []
    promoted = []
    for day in range(8, 38):
        so_far = log.select(log["time"] < log["time"].min() + day * DAY)
        study = Study(so_far, settings, EarlierRuns(windows=list(windows)), outside=equal).run()
        windows.append(window_of(study.recent))
        promoted.append(study.verdict.promote)
    return promoted


def main(logs: int, first_seed: int, words: list[str]) -> None:
    seeds = range(first_seed, first_seed + logs)

    def is_wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    rows = [row(name, seeds) for name in SITES if is_wanted(name)]
    if rows:
        show(f"{logs} logs a row", rows)
    if is_wanted("losers"):
        named = [truly for seed in seeds for truly in named_losers(seed)]
        print(f"\nOf {len(named)} queries named as losers in {logs} logs, {np.mean(named):.0%} truly lose.")
    if is_wanted("nights"):
        nights = np.array([thirty_nights(seed) for seed in seeds])
        print(
            f"\nAn equal ranker is promoted on {nights.mean():.1%} of nights, and at least once in thirty nights "
            f"on {nights.any(axis=1).mean():.0%} of {logs} sites."
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100, int(sys.argv[2]) if sys.argv[2:] else 0, sys.argv[3:])
