"""Thirty days in which each pipeline serves the traffic that it learns from. Clicks are simulated.

python -m benchmarks.closed_loop                 both sites at both levels of traffic, which takes hours
python -m benchmarks.closed_loop --report        the table and the README's plot, from the cached runs
python -m benchmarks.closed_loop --sites shop --pages 1500 --pipelines ulter --seeds 100 --days 10 --again

Runs are cached whatever the code, so pass --again after changing it.
"""

import argparse
import tomllib
from dataclasses import replace
from itertools import product

from threadpoolctl import threadpool_limits

from benchmarks.closed_loop.nightly_lightgbm import PEERS
from benchmarks.closed_loop.report import PIPELINES, published_runs, save_plot, show_table
from benchmarks.closed_loop.runs import DAYS, Case, Run, best_leaves, run_of
from benchmarks.closed_loop.sites import SITES
from benchmarks.closed_loop.variants import VARIANTS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES))
    parser.add_argument("--pages", nargs="+", type=int, default=[1500, 15_000], help="a day")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"])
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="tune on 100 and above")
    parser.add_argument("--days", type=int, default=DAYS)
    parser.add_argument("--set", nargs="+", default=[], help="ulter's settings as TOML, such as gate.holdout=0.3")
    parser.add_argument("--tuning-pages", type=int, help="tune the peers at this traffic and not their own")
    parser.add_argument("--again", action="store_true", help="replace the cached runs")
    parser.add_argument("--report", action="store_true", help="run nothing, and redraw the plot")
    return parser.parse_args()


def run_all(options: argparse.Namespace) -> list[Run]:
    runs = []
    choices = product(options.sites, options.pages, options.variants, options.seeds, options.pipelines)
    for site, pages, variant, seed, pipeline in choices:
        case = Case(site, pages, variant, pipeline, seed, options.days)
        if pipeline in PEERS:
            leaves = best_leaves(replace(case, pages=options.tuning_pages or pages))
            case = replace(case, leaves=leaves)
        else:
            case = replace(case, settings=tomllib.loads("\n".join(options.set)))
        runs.append(run_of(case, options.again))
    return runs


def main() -> None:
    options = parse_options()
    if not options.report:
        show_table(run_all(options))
        return
    runs = published_runs()
    if not runs:
        raise SystemExit("No run is cached yet. Run the benchmark without --report first.")
    show_table(runs)
    save_plot(runs)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
