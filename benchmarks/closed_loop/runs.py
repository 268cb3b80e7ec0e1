"""One pipeline on one site for one seed: serving the days, measuring them by the truth, and caching the result."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.closed_loop import variants
from benchmarks.closed_loop.live_ulter import LiveUlter, Row
from benchmarks.closed_loop.nightly_lightgbm import PEERS, NightlyLightGBM
from benchmarks.closed_loop.sites import SITES
from benchmarks.closed_loop.traffic import HONEST, Traffic, traffic_of
from benchmarks.common import ROOT
from benchmarks.site_peers import LEAVES
from ulter.arrays import Array
from ulter.ranks import discounts

CACHE = ROOT / ".ulter" / "benchmarks" / "closed-loop"
DAYS = 30
# Seeds from here up are for tuning, and stay out of the table.
TUNING_SEED = 100


@dataclass(frozen=True)
class Case:
    """Everything that decides a run, apart from the code."""

    site: str
    pages: int
    variant: str
    pipeline: str
    seed: int
    days: int = DAYS
    leaves: int = 0  # a peer's size
    settings: dict[str, Row] = field(default_factory=dict)  # ulter's

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:8]
        return CACHE / f"{self.site}-{self.pages}-{self.variant}-{self.pipeline}-{self.seed}-{digest}.json"


@dataclass
class Run:
    """The true worth of every honest visitor's page, by day, beside that of the first stage's order."""

    case: Case
    ndcg: list[float] = field(default_factory=list)
    clicks: list[float] = field(default_factory=list)
    first_stage_ndcg: list[float] = field(default_factory=list)
    first_stage_clicks: list[float] = field(default_factory=list)
    statuses: list[Row] = field(default_factory=list)
    # For each page of the trending query: hours since the trend began, and whether the product was in the top 3.
    trend_hours: list[float] = field(default_factory=list)
    trend_on_top: list[bool] = field(default_factory=list)
    cpu_seconds: float = 0.0

    @classmethod
    def load(cls, path: Path) -> "Run":
        stored = json.loads(path.read_text())
        return cls(**{**stored, "case": Case(**stored["case"])})

    def save(self) -> None:
        CACHE.mkdir(parents=True, exist_ok=True)
        self.case.path.write_text(json.dumps(asdict(self), default=str))

    def measure(self, traffic: Traffic, shown: Array) -> None:
        ndcg, clicks = _true_worth(traffic, shown)
        self.ndcg.append(ndcg)
        self.clicks.append(clicks)
        ndcg, clicks = _true_worth(traffic, traffic.day.order[traffic.queries, : shown.shape[1]])
        self.first_stage_ndcg.append(ndcg)
        self.first_stage_clicks.append(clicks)

    def follow_trend(self, traffic: Traffic, shown: Array) -> None:
        column = variants.trending_column(SITES[self.case.site], self.case.seed)
        searches = traffic.queries == variants.TREND_QUERY
        hours = 24 * (traffic.number - variants.TREND_DAYS.start) + traffic.hours[searches]
        self.trend_hours += hours.round(2).tolist()
        self.trend_on_top += (shown[searches, :3] == column).any(axis=1).tolist()


def _true_worth(traffic: Traffic, shown: Array) -> tuple[float, float]:
    """DCG@10 over the best that the candidates allow, and the expected clicks on a page."""
    honest = traffic.targets == HONEST
    queries = traffic.queries[honest]
    appeal = traffic.day.appeal[queries[:, None], shown[honest]]
    best_appeal = -np.sort(-traffic.day.appeal, axis=1)[queries, : shown.shape[1]]
    discount = discounts(shown.shape[1], 10)
    ndcg = (appeal @ discount).sum() / (best_appeal @ discount).sum()
    return float(ndcg), float((appeal @ traffic.curve).mean())


def _serve_days(case: Case, pipeline: LiveUlter | NightlyLightGBM) -> Run:
    site = SITES[case.site]
    seller = variants.seller_columns(site, case.seed) if case.variant == "fraud" else None
    days = islice(variants.days_of(site, case.variant, case.seed), case.days)
    run = Run(case)
    began = time.process_time()
    for number, day in enumerate(days):
        if number > 0:
            pipeline.night()
        traffic = traffic_of(day, number, site.curve, case.pages, case.seed, seller)
        shown = pipeline.serve(traffic)
        run.measure(traffic, shown)
        if case.variant == "trend" and number >= variants.TREND_DAYS.start:
            run.follow_trend(traffic, shown)
        run.statuses.append(pipeline.status())
        run.cpu_seconds = time.process_time() - began
        _print_day(run)
    return run


def _print_day(run: Run) -> None:
    gain = run.ndcg[-1] - run.first_stage_ndcg[-1]
    more_clicks = run.clicks[-1] / run.first_stage_clicks[-1] - 1
    figures = f"NDCG {run.ndcg[-1]:.3f} ({gain:+.3f})  clicks {more_clicks:+.1%}  CPU {run.cpu_seconds:.0f} s"
    print(f"day {len(run.ndcg):2}  {figures}  {run.statuses[-1]}", flush=True)


def run_of(case: Case, again: bool = False) -> Run:
    """The cached run, unless there is none or it is wanted `again`."""
    if case.path.exists() and not again:
        return Run.load(case.path)
    print(case, flush=True)
    if case.pipeline in PEERS:
        run = _serve_days(case, PEERS[case.pipeline](case.leaves))
    else:
        run = _serve_days(case, LiveUlter(case.settings, case.seed))
    run.save()
    return run


def best_leaves(case: Case) -> int:
    """The size at which a peer does best on the plain site, with a seed that the table does not use."""
    trial = replace(case, variant="plain", seed=TUNING_SEED)
    return max(LEAVES, key=lambda leaves: np.mean(run_of(replace(trial, leaves=leaves)).ndcg))
