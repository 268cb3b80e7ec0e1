"""The table and the README's plot, from whichever runs there are."""

import math
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.closed_loop.runs import CACHE, DAYS, TUNING_SEED, Run
from benchmarks.closed_loop.variants import TREND_DAYS
from benchmarks.common import IMAGES, show

PIPELINES = {"ulter": "ulter", "lightgbm": "LightGBM with position", "lightgbm-rates": "LightGBM with click rates"}
SITE_NAMES = {"mq2007": "MQ2007", "shop": "Shop"}

# Swaps and the control group move a product on some pages, so its place is judged over this many in a row.
TREND_PAGES = 10
RISEN_PAGES = 4
SUNK_PAGES = 1

# Runs that differ only in their seed, by site, pages a day, variant and pipeline.
Groups = dict[tuple[str, int, str, str], list[Run]]


def published_runs() -> list[Run]:
    """The cached runs at the default settings, on seeds that were not used for tuning. Only a variant may be short."""
    runs = [Run.load(path) for path in sorted(CACHE.glob("*.json"))]
    usual = [run for run in runs if run.case.seed < TUNING_SEED and not run.case.settings]
    whole = [run for run in usual if run.case.days == DAYS or run.case.variant != "plain"]
    # Seeds differ more than pipelines do, so a peer's run counts only beside ours.
    ours = {_site_of(run) for run in whole if run.case.pipeline == "ulter"}
    return [run for run in whole if _site_of(run) in ours]


def _site_of(run: Run) -> tuple[str, int, str, int]:
    return run.case.site, run.case.pages, run.case.variant, run.case.seed


def _grouped(runs: list[Run]) -> Groups:
    groups: Groups = defaultdict(list)
    for run in runs:
        groups[run.case.site, run.case.pages, run.case.variant, run.case.pipeline].append(run)
    return dict(sorted(groups.items()))


def _with_error(values: list[float], form: str) -> str:
    """The mean over seeds, and its standard error if there are several."""
    mean = f"{np.mean(values):+{form}}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {np.std(values, ddof=1) / np.sqrt(len(values)):{form}}"


def _trend_hours(run: Run) -> tuple[float, float]:
    """Hours from the trend's start until the product is in the top 3, and from its end until it is out again."""
    pages_on_top = sliding_window_view(run.trend_on_top, TREND_PAGES).sum(axis=1)
    hours = np.array(run.trend_hours[TREND_PAGES - 1 :])
    end = 24 * len(TREND_DAYS)
    risen = hours[(hours < end) & (pages_on_top >= RISEN_PAGES)]
    sunk = hours[(hours >= end) & (pages_on_top <= SUNK_PAGES)] - end
    return risen.min(initial=np.inf), sunk.min(initial=np.inf)


def _trend_cells(runs: list[Run]) -> dict[str, str]:
    rises = []
    falls = []
    for run in runs:
        rise, fall = _trend_hours(run)
        # Rank 20 is the first stage's, and the pipeline may have raised the product before its trend.
        was_on_top = sum(run.trend_on_top[:TREND_PAGES]) >= RISEN_PAGES
        rises.append("there already" if was_on_top else f"{rise:.0f}".replace("inf", "never"))
        can_sink = np.isfinite(rise) and run.case.days > TREND_DAYS.stop
        falls.append(f"{fall:.0f}".replace("inf", "never") if can_sink else "-")
    return {"Hours to the top 3": ", ".join(rises), "Hours to sink": ", ".join(falls)}


def _fraud_cells(runs: list[Run], plain_runs: list[Run]) -> dict[str, str]:
    """Over as many days as the runs with fraud have."""
    plain_clicks = {run.case.seed: run.clicks for run in plain_runs}
    changes = [
        sum(run.clicks) / sum(plain_clicks[run.case.seed][: run.case.days]) - 1
        for run in runs
        if run.case.seed in plain_clicks
    ]
    return {"Clicks against no fraud": ", ".join(f"{change:+.1%}" for change in changes)}


def _lead_cells(peers_runs: list[Run], our_runs: list[Run]) -> dict[str, str]:
    """ulter's lead over a peer, seed by seed."""
    ours = {run.case.seed: np.mean(run.ndcg) for run in our_runs}
    leads = [float(ours[run.case.seed] - np.mean(run.ndcg)) for run in peers_runs if run.case.seed in ours]
    return {"ulter's lead": _with_error(leads, ".3f")} if leads else {}


def show_table(runs: list[Run]) -> None:
    groups = _grouped(runs)
    rows = []
    for (site, pages, variant, pipeline), seeds in groups.items():
        gains = np.array([np.subtract(run.ndcg, run.first_stage_ndcg) for run in seeds])
        more_clicks = [sum(run.clicks) / sum(run.first_stage_clicks) - 1 for run in seeds]
        row = {
            "Site": SITE_NAMES[site],
            "Pages a day": f"{pages:,}",
            "Variant": variant,
            "Pipeline": PIPELINES[pipeline],
            "Seeds": len(seeds),
            "Days": seeds[0].case.days,
            "NDCG@10": f"{np.mean([run.ndcg for run in seeds]):.3f}",
            "Gain": _with_error(gains.mean(axis=1).tolist(), ".3f"),
            "Worst day of any seed": f"{gains.min():+.3f}",
            "Clicks": _with_error(more_clicks, ".1%"),
        }
        if pipeline != "ulter":
            row |= _lead_cells(seeds, groups.get((site, pages, variant, "ulter"), []))
        if variant == "trend" and seeds[0].trend_hours:
            row |= _trend_cells(seeds)
        if variant == "fraud":
            row |= _fraud_cells(seeds, groups.get((site, pages, "plain", pipeline), []))
        rows.append(row)
    show("The pages served, as the mean of the days, against the first stage on the same searches", rows)


def save_plot(runs: list[Run]) -> None:
    """One panel for each plain site and level of traffic."""
    groups = _grouped([run for run in runs if run.case.variant == "plain"])
    panels = sorted({(site, pages) for site, pages, _, _ in groups})
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    days = np.arange(1, DAYS + 1)
    for number, (site, pages) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.axhline(0, color="grey", linewidth=1, label="The first stage")
        for colour, (pipeline, name) in enumerate(PIPELINES.items()):
            seeds = groups.get((site, pages, "plain", pipeline), [])
            if seeds:
                gains = [np.subtract(run.ndcg, run.first_stage_ndcg) for run in seeds]
                axes.plot(days, np.mean(gains, axis=0), color=f"C{colour}", label=f"{name} (seeds: {len(seeds)})")
        axes.set_xlabel("Day")
        axes.set_title(f"{SITE_NAMES[site]}, {pages:,} simulated pages a day", size=10)
        axes.legend(loc="lower right", fontsize=8, framealpha=1)
    figure.supylabel("Gain in true NDCG@10 of the pages served", size=10)
    figure.savefig(IMAGES / "closed-loop.png", dpi=110)
