"""The first use after an install, which compiles the kernels, against the second."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.interfaces.processes import run_python
from ulter.simulation.demo import demo_files

TURNS = 3
# Each is given the folder of the demo's files. The last serves the model that the one before it saves.
PROGRAMS = {
    "`study`, without user ids": """
import sys, pandas, ulter
folder = sys.argv[1]
clicks = pandas.read_csv(f"{folder}/data/clicks/demo.csv").drop(columns="user_id")
ulter.study(ulter.read_log(clicks, f"{folder}/data/features"))
""",
    "`study`": """
import sys, ulter
folder = sys.argv[1]
log = ulter.read_log(f"{folder}/data/clicks", f"{folder}/data/features")
ulter.study(log).model.save(f"{folder}/ranker.json")
""",
    "`Reranker`": """
import sys, ulter
reranker = ulter.Reranker.load(f"{sys.argv[1]}/ranker.json", design="auto", salt="the benchmark's")
results = [{"doc_id": f"d{rank}", **{f"f{index}": rank / index for index in range(1, 9)}} for rank in range(10)]
for page in range(2):
    reranker.rerank(results, impression_id=page, query_id="q0", user_id="u0")
    reranker.feedback(impression_id=page, doc_id="d1", type="click")
""",
}


def _first_and_second(program: str, folder: str) -> list[float]:
    with tempfile.TemporaryDirectory() as empty:
        return [run_python(["-c", program, folder], env={"NUMBA_CACHE_DIR": empty}).seconds for _ in range(2)]


def show_first_use() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in demo_files().items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True)
            path.write_text(text)
        for name, program in PROGRAMS.items():
            first, second = np.median([_first_and_second(program, folder) for _ in range(TURNS)], axis=0)
            times = {"First": f"{first:.1f} s", "Second": f"{second:.1f} s", "Ratio": f"{first / second:.2f}"}
            rows.append({"": name, **times})
    show(f"CPU time of a whole process on the demo's log, median of {TURNS}", rows)
