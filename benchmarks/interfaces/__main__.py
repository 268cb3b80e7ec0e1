"""python -m benchmarks.interfaces [CASE ...] [--folder DIR]

A case is "first use", a command such as "ulter score", or a name such as "Ranker.predict". All are run by default.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import show
from benchmarks.interfaces.commands import COMMANDS, seconds_of
from benchmarks.interfaces.first_use import show_first_use
from benchmarks.interfaces.functions import FUNCTIONS
from benchmarks.interfaces.inputs import write_inputs
from benchmarks.interfaces.processes import run_python

SMALL, LARGE = 3000, 60_000  # pages of ten results
FIRST_USE = "first use"
COMMAND_OF = {f"ulter {name}": name for name in COMMANDS}
CASES = [*FUNCTIONS, *COMMAND_OF]


def _seconds(case: str, folder: Path, pages: int) -> float:
    if case in COMMAND_OF:
        return seconds_of(COMMAND_OF[case], folder, pages)
    return float(run_python(["-m", "benchmarks.interfaces.functions", case, str(folder), str(pages)]).output)


def _in_running_order(chosen: list[str]) -> list[str]:
    if any(COMMANDS[COMMAND_OF[case]].after_run for case in chosen if case in COMMAND_OF):
        chosen = [*chosen, "ulter run"]
    return [case for case in CASES if case in chosen]


def show_cases(cases: list[str], root: Path) -> None:
    times: dict[str, list[float]] = {case: [] for case in cases}
    for pages in (SMALL, LARGE):
        folder = root / str(pages)
        if not folder.exists():
            write_inputs(folder, pages)
        for case in cases:
            if pages == SMALL or case in FUNCTIONS or COMMANDS[COMMAND_OF[case]].takes_input:
                times[case].append(_seconds(case, folder, pages))
                print(f"{case}, {pages:,} pages: {times[case][-1]:.2f} s", file=sys.stderr)

    headings = [f"{pages:,} pages" for pages in (SMALL, LARGE)]
    worst_first = sorted(cases, key=lambda case: -max(times[case]))
    rows = [
        {"": f"`{case}`"} | {heading: f"{spent:.2f}" for heading, spent in zip(headings, times[case], strict=False)}
        for case in worst_first
    ]
    show("CPU seconds, in a fresh process", rows)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=[FIRST_USE, *CASES])
    parser.add_argument("--folder", type=Path, help="Keep the inputs here, to profile a case on them.")
    options = parser.parse_args()
    unknown = set(options.cases) - {FIRST_USE, *CASES}
    if unknown:
        parser.error(f"There is no case {min(unknown)}. There are: {'; '.join(CASES)}.")

    cases = _in_running_order(options.cases)
    if cases:
        with tempfile.TemporaryDirectory() as temporary:
            show_cases(cases, (options.folder or Path(temporary)).resolve())
    if FIRST_USE in options.cases:
        show_first_use()


if __name__ == "__main__":
    main()
