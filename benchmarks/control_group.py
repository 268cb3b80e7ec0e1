"""How soon the control group takes a bad champion off, how seldom a good one, and what it costs.

The engine `reranker` sends every page through a Reranker. The engine `blocks` feeds the same statistics 500 pages at
a time, and is far quicker. Clicks are simulated. Runs are cached whatever the code, so pass --again after changing it.
"""

import argparse
import gc
import heapq
import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import ulter
from benchmarks.common import ROOT, show
from benchmarks.live_site import (
    BLOCK,
    FIRST_STAGE,
    MEAN_DELAY,
    PEOPLE,
    QUERIES,
    RESULTS,
    START,
    UNEQUAL_PRICES,
    UNEVEN_APPEAL,
    Case,
    Site,
    Visits,
    worth,
)
from ulter.arrays import Array
from ulter.live import counting
from ulter.live.judgement import LARGEST_SHARE, Judgement
from ulter.live.plan import GROUPS
from ulter.live.swaps import SwapSchedule
from ulter.live.trial import CLICKS, CONVERSIONS, ORDERS, OUTCOMES, PAGES, USUAL_CLICKS, VALUE, Trial
from ulter.service.request import view_of
from ulter.service.results import Results, Search
from ulter.serving import draw_order

FIRST_SEED = 10_000  # the thresholds were tuned on lower ones
SETTLED = 100_000  # pages, after which the cost is counted
GAIN = (0.1, 0.1)
CASES = {
    "loss": Case("Loses 8% of clicks", 50_000, (-0.08, -0.08)),
    "break": Case("Gains 10%, then loses 18%", 175_000, GAIN, trouble_at=125_000, later=(-0.18, -0.18)),
    "collapse": Case(
        "Gains 40%, then loses 18%", 150_000, (0.4, 0.4), trouble_at=100_000, later=(-0.18, -0.18), appeal=UNEVEN_APPEAL
    ),
    "value": Case("Gains 5% of clicks, loses 20% of value", 300_000, (0.05, -0.2), prices=UNEQUAL_PRICES),
    "equal": Case("Equal", 300_000, (0.0, 0.0), has_seasons=True),
    "slight": Case("Gains 3%", 300_000, (0.03, 0.03), has_seasons=True),
    "better": Case("Gains 10%", 300_000, GAIN, has_seasons=True),
    "silent": Case("Gains 10%, a day with no feedback", 15_000, GAIN, trouble_at=3000, has_silent_day=True),
}
DEADLINES = {"loss": 15_000, "break": 12_000, "collapse": 12_000}
RUNS = 200
# The engine `reranker` takes about two hours for these, so the other cases are left to `blocks`.
THROUGH_RERANKER = ("loss", "silent", "break", "value", "equal")
CACHE = ROOT / ".ulter" / "benchmarks" / "control-group"


class Reading(NamedTuple):
    """After one block: the results that its pages showed, and what the status then says."""

    shown: Array
    is_taken_off: bool
    clicks: dict[str, float] | None
    is_silent: bool = False


class ThroughReranker:
    """The product as a site uses it. The model orders by one feature, which the site sets to give the case's lift."""

    def __init__(self, case: Case, seed: int) -> None:
        self.site = Site(case, seed, robots=True)
        self.reranker = ulter.Reranker(_model_of_one_feature(), design="auto", salt=f"seed {seed}")
        self.orders_to_come: list[tuple[int, int, int, float]] = []

    def serve(self, visits: Visits) -> Reading:
        case = self.site.case
        ranks = np.argsort(case.champions_order(visits.first_page))
        results = [{"doc_id": doc, "match": 1 - (rank + 1) / (RESULTS + 1)} for doc, rank in enumerate(ranks.tolist())]
        # Every request of a block has the same results and time, so those are parsed once.
        candidates = Results.of(results)
        view = view_of(timestamp=visits.time)
        pages = []
        asked = zip(visits.queries.tolist(), visits.people.tolist(), strict=True)
        for number, (query, person) in enumerate(asked, visits.first_page):
            search = Search(impression_id=str(number), query_id=f"q{query}", user_id=f"u{person}")
            pages.append(self.reranker.serve(candidates, search, view).shown)
        shown = np.array(pages)
        clicks, orders = self.site.respond(visits, shown)
        for index, result, value, time in zip(*(column.tolist() for column in orders), strict=True):
            heapq.heappush(self.orders_to_come, (time, visits.first_page + index, result, value))
        self._send_feedback(visits, shown, clicks)
        status = self.reranker.status()
        is_silent = any(alert.startswith("No feedback") for alert in status["alerts"])
        return Reading(shown, status["serving"] != "champion", status["lift"].get("clicks"), is_silent)

    def _send_feedback(self, visits: Visits, shown: Array, clicks: Array) -> None:
        events = [
            {"impression_id": visits.first_page + index, "doc_id": int(shown[index, slot]), "type": "click"}
            for index, slot in np.argwhere(clicks).tolist()
        ]
        while self.orders_to_come and self.orders_to_come[0][0] <= visits.time:
            time, page, result, value = heapq.heappop(self.orders_to_come)
            order = {"impression_id": page, "doc_id": result, "type": "conversion", "value": value}
            events.append(order | {"timestamp": time})
        if self.site.case.is_tracked(visits.first_page):
            for event in events:
                self.reranker.feedback(**{"timestamp": visits.time, **event})


@cache
def _model_of_one_feature() -> ulter.Ranker:
    """A linear ranker that puts a higher `match` first."""
    rng = np.random.default_rng(0)
    pages, positions = np.divmod(np.arange(500 * RESULTS), RESULTS)
    match = rng.random(len(pages))
    clicks = rng.random(len(pages)) < match / (positions + 1)
    rows = {"impression_id": pages, "doc_id": np.arange(len(pages)), "position": positions + 1, "match": match}
    log = ulter.read_log(pd.DataFrame(rows).assign(click=clicks), feature_columns=["match"])
    return replace(ulter.train(log, ulter.Bias.assume(eta=1), "linear"), context=None)


class InBlocks:
    """The product's Trial, Judgement and SwapSchedule. What joins events to pages is left out, and so are robots."""

    def __init__(self, case: Case, seed: int) -> None:
        self.site = Site(case, seed, robots=False)
        self.group_of = self.site.rng.integers(GROUPS, size=PEOPLE)
        self.trial = Trial()
        self.swaps = SwapSchedule()
        self.control_groups = round(LARGEST_SHARE * GROUPS)
        self.query_pages = np.zeros(2 * QUERIES)
        self.query_clicks = np.zeros(2 * QUERIES)
        self.orders_to_come: list[tuple[int, int, int, int, float, float]] = []
        self.values: list[float] = []

    def serve(self, visits: Visits) -> Reading:
        groups = self.group_of[visits.people]
        in_control = groups < self.control_groups
        share = self.control_groups / GROUPS
        weights = np.where(in_control, 1 - share, share)
        shown, is_swapped = self._pages(visits, in_control)
        clicked, orders = self.site.respond(visits, shown)
        clicks = clicked.sum(axis=1)
        self.swaps.evidence += int(clicks[is_swapped].sum())

        usual = self._usual_clicks(2 * visits.queries + groups % 2, clicks)
        arms = in_control.astype(int)
        for column, amounts in ((PAGES, 1), (USUAL_CLICKS, usual), (CLICKS, clicks)):
            np.add.at(self.trial.blocks[-1].sums[column], (arms, groups), (weights * amounts).astype(np.float32))
        for index, value, time in zip(orders.page.tolist(), orders.value.tolist(), orders.time.tolist(), strict=True):
            order = (time, visits.first_page, arms[index], groups[index], weights[index], value)
            heapq.heappush(self.orders_to_come, order)
        self._count_orders(visits.time)
        self.trial.count_pages(BLOCK, visits.time)

        delay = -MEAN_DELAY * math.log(1 - counting.COMPLETE_SHARE)
        complete_until = int(visits.time - delay) if visits.time - START > 2 * delay else None
        judgement = Judgement.of(self.trial, complete_until)
        self.control_groups = judgement.control_groups(tuple(OUTCOMES))
        return Reading(shown, bool(judgement.loss(tuple(OUTCOMES))), judgement.shown().get("clicks"))

    def _pages(self, visits: Visits, in_control: Array) -> tuple[Array, Array]:
        """Each page's results, and whether they were swapped."""
        rng = self.site.rng
        shown = np.where(in_control[:, None], FIRST_STAGE, self.site.case.champions_order(visits.first_page))
        is_swapped = rng.random(BLOCK) < self.swaps.share(is_curve_measured=True)
        swaps = rng.choice(_swaps(), is_swapped.sum())
        shown[is_swapped] = np.take_along_axis(shown[is_swapped], swaps, axis=1)
        return shown, is_swapped

    def _usual_clicks(self, slots: Array, clicks: Array) -> Array:
        """As TrialCounter finds them: from the query's earlier pages in the other half of the groups."""
        site_rate = self.query_clicks.sum() / max(self.query_pages.sum(), 1)
        pages = self.query_pages[slots ^ 1]
        usual = (self.query_clicks[slots ^ 1] - pages * site_rate) / (pages + counting.QUERY_PRIOR_PAGES)
        self.query_pages += np.bincount(slots, minlength=2 * QUERIES)
        self.query_clicks += np.bincount(slots, clicks, 2 * QUERIES)
        return usual

    def _count_orders(self, now: int) -> None:
        cap = math.inf
        if len(self.values) >= counting.FEWEST_VALUES:
            cap = np.quantile(self.values[-counting.KEPT_ORDERS :], counting.VALUE_CAP_QUANTILE)
        while self.orders_to_come and self.orders_to_come[0][0] <= now:
            _, page, arm, group, weight, value = heapq.heappop(self.orders_to_come)
            self.values.append(value)
            for column, amount in ((ORDERS, 1), (CONVERSIONS, weight), (VALUE, weight * min(value, cap))):
                self.trial.add(page, column, arm, group, amount)


@cache
def _swaps() -> Array:
    """Orders of swapped pages, as the product draws them."""
    return np.array(
        [draw_order(RESULTS, str(page), "swap", 1.0, b"salt", None, RESULTS, [])[0] for page in range(2000)]
    )


ENGINES = {"blocks": InBlocks, "reranker": ThroughReranker}


@dataclass
class Run:
    """`off_after` and `alert_after` count pages from the start of the trouble."""

    off_after: float = math.inf
    alert_after: float = math.inf
    range_held: bool = True
    clicks_given_up: float = 0.0
    clicks_to_gain: float = 0.0


def run(engine_name: str, case: Case, seed: int) -> Run:
    engine = ENGINES[engine_name](case, seed)
    found = Run()
    for first_page in range(0, case.pages, BLOCK):
        reading = engine.serve(engine.site.visits(first_page))
        since_trouble = first_page + BLOCK - case.trouble_at
        champion = worth(case.champions_order(first_page), case.appeal)
        first_stage = worth(FIRST_STAGE, case.appeal)
        truth = champion / first_stage - 1
        if reading.clicks and not reading.clicks["low"] <= truth <= reading.clicks["high"]:
            found.range_held = False
        if reading.is_silent:
            found.alert_after = min(found.alert_after, since_trouble)
        if reading.is_taken_off:
            found.off_after = since_trouble
            break
        is_broken = case.later and since_trouble > 0
        if first_page >= SETTLED and not is_broken:
            found.clicks_given_up += champion - worth(reading.shown, case.appeal).mean()
            found.clicks_to_gain += champion - first_stage
    return found


def cached_run(engine_name: str, key: str, seed: int, again: bool) -> Run:
    path = CACHE / f"{engine_name}-{key}-{seed}.json"
    if path.exists() and not again:
        return Run(**json.loads(path.read_text()))
    # Collecting garbage among a run's open pages would take a quarter of its time.
    gc.disable()
    found = run(engine_name, CASES[key], seed)
    gc.collect()
    CACHE.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(found)))
    return found


def row(engine_name: str, key: str, found: list[Run]) -> dict[str, object]:
    case = CASES[key]
    off_after = np.array([own.off_after for own in found])
    cells: dict[str, object] = {"Champion": case.name, "Engine": engine_name, "Runs": len(found)}
    cells["Taken off"] = int(np.isfinite(off_after).sum())
    if key in DEADLINES:
        cells["In time"] = int(((off_after > 0) & (off_after <= DEADLINES[key])).sum())
    if min(case.later or case.lifts) < 0:
        quantiles = np.quantile(off_after, [0.5, 0.9], method="inverted_cdf")
        cells["Pages: median, 90%"] = ", ".join(f"{pages:,.0f}" for pages in quantiles)
    if case.has_seasons:
        cells["Range held"] = sum(own.range_held for own in found)
    if min(case.lifts) > 0 and any(own.clicks_to_gain for own in found):
        given_up = sum(own.clicks_given_up for own in found) / sum(own.clicks_to_gain for own in found)
        cells["Gain given up"] = f"{given_up:.1%}"
    if case.has_silent_day:
        cells["Latest alert"] = f"{max(own.alert_after for own in found):,.0f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, help="by default, the one that the published figure has")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--again", action="store_true", help="replace the cached runs")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    rows = []
    for key in options.cases:
        engine_name = options.engine or ("reranker" if key in THROUGH_RERANKER else "blocks")
        found = [cached_run(engine_name, key, seed, options.again) for seed in seeds]
        rows.append(row(engine_name, key, found))
    show("The control group", rows)


if __name__ == "__main__":
    main()
