"""A Reranker and the service, with a catalogue of a million items and a million known visitors. Requests hold 100 ids.

python -m benchmarks.personal.million [VISITORS_AND_ITEMS]

Each known visitor has one page of 24 results with a click. Each request is a random one's, with random items.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import orjson
import pandas as pd
import psutil

import ulter
from benchmarks.common import show
from benchmarks.personal.shop import CATEGORIES, TasteShop
from benchmarks.serving import Caller, recording_service
from ulter.arrays import blocks, hash_text
from ulter.ops.shared.in_workspace import WorkspaceStore
from ulter.ops.visitor_file import write_visits
from ulter.ops.workspace import Workspace
from ulter.scoring import lists_of_frame
from ulter.state.personal.visits import CLICK, OUTCOME, PAGE, Traits, Visits, visitors_and_sessions

CANDIDATES, SHOWN = 100, 24
WARM_UP, REQUESTS = 2000, 3000
SETTINGS = f'categorical = {orjson.dumps(CATEGORIES).decode()}\n[serving]\ndesign = "auto"\n'


def trained_model() -> ulter.Ranker:
    shop = TasteShop(0, taste=1.5, users=1000)
    log = shop.read(shop.browse(shop.visits(6000)))
    return replace(ulter.train(log, ulter.calibrate(log)), rerank_depth=CANDIDATES)


def earlier_visits(model: ulter.Ranker, catalogue: pd.DataFrame, count: int) -> Iterator[Visits]:
    rng = np.random.default_rng(0)
    fields = model.tastes.fields
    lists = lists_of_frame(catalogue, fields.schema)._replace(doc=hash_text(catalogue["doc_id"]))
    traits = Traits.of(lists, fields)
    for part in blocks(count, 5000):
        users = hash_text([f"user-{number}" for number in range(part.start, part.stop)])
        pages = np.zeros(len(users), PAGE)
        pages["impression"] = rng.integers(2**63, size=len(users))
        pages["time"] = time.time_ns() // 1000
        pages["visitor"], pages["session"] = visitors_and_sessions(users, users)
        pages["length"] = SHOWN
        shown = traits.take(rng.integers(len(catalogue), size=SHOWN * len(users)))
        clicks = np.zeros(len(users), OUTCOME)
        clicks[["impression", "time"]] = pages[["impression", "time"]]
        clicks["doc"], clicks["kind"] = shown.doc[::SHOWN], CLICK
        yield Visits(fields, pages, np.tile(np.arange(1, SHOWN + 1, dtype=np.uint8), len(users)), shown, clicks)


def fill(model: ulter.Ranker, count: int, workspace: Workspace) -> None:
    """Give a workspace its catalogue and its visitors."""
    (workspace.root / "ulter.toml").write_text(SETTINGS)
    catalogue = TasteShop(0, items=count, queries=1).catalogue()
    catalogue.to_parquet(workspace.root / "data/features/items.parquet")
    write_visits(WorkspaceStore(workspace), earlier_visits(model, catalogue, count))


def request(rng: np.random.Generator, number: int, count: int) -> dict[str, object]:
    items = rng.choice(count, CANDIDATES, replace=False).tolist()
    matches = np.sort(rng.standard_normal(CANDIDATES))[::-1].round(3).tolist()
    results = [{"doc_id": f"item-{item}", "match": match} for item, match in zip(items, matches, strict=True)]
    user = f"user-{rng.integers(count)}"
    ids = {"impression_id": f"page-{number}", "query_id": f"query-{number % 150}", "user_id": user, "session_id": user}
    return ids | {"limit": SHOWN, "results": results}


def figures(waits: list[float], megabytes: int) -> dict[str, object]:
    shares = {f"p{share}": f"{1000 * np.percentile(waits, share):.2f} ms" for share in (50, 99)}
    return shares | {"Memory": f"{megabytes:,} MB"}


def click_on(page: int, doc_id: str) -> dict[str, object]:
    return {"impression_id": f"page-{page}", "doc_id": doc_id, "type": "click"}


def over_http(model: ulter.Ranker, count: int) -> dict[str, object]:
    """The time that a caller waits, and the memory of all the service's processes."""
    rng = np.random.default_rng(1)
    waits = []
    with recording_service([model], "auto", partial(fill, model, count)) as (port, process, _):
        caller = Caller(port)
        processes = [process, *process.children(recursive=True)]
        for number in range(WARM_UP + REQUESTS):
            if number == WARM_UP:
                used_before = cpu_seconds(processes)
            body = orjson.dumps(request(rng, number, count))
            began = time.perf_counter()
            answer = caller.post(b"/rerank", body)
            waited = time.perf_counter() - began
            page = orjson.loads(answer)
            if page["version"] and number >= WARM_UP:  # the control group's pages are quicker
                waits.append(waited)
            if page["version"] or number % 2:
                caller.post(b"/feedback", orjson.dumps(click_on(number, page["results"][0]["doc_id"])))
            time.sleep(0.004)
        used = cpu_seconds(processes) - used_before
        size = sum(own.memory_full_info().pss for own in processes)
    return figures(waits, size >> 20) | {"CPU for a page and its click": f"{1000 * used / REQUESTS:.2f} ms"}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(own.cpu_times()[:2]) for own in processes)


def in_python(model: ulter.Ranker, count: int) -> dict[str, object]:
    """The CPU time of a call, and the memory of this process."""
    catalogue = TasteShop(0, items=count, queries=1).catalogue()
    reranker = ulter.Reranker(model, design="auto", salt="benchmark", version=1, catalogue=catalogue)
    for visits in earlier_visits(model, catalogue, count):
        reranker.auto.note_visit(visits)
    rng = np.random.default_rng(1)
    waits = []
    for number in range(WARM_UP + REQUESTS):
        asked = request(rng, number, count)
        began = time.thread_time()
        page = reranker.rerank(**asked)
        waited = time.thread_time() - began
        is_personal = page.rows[0]["model_version"]
        if is_personal and number >= WARM_UP:
            waits.append(waited)
        if is_personal or number % 2:
            reranker.feedback(**click_on(number, page.results[0]["doc_id"]))
    return figures(waits, psutil.Process().memory_info().rss >> 20)


def main(count: int) -> None:
    model = trained_model()
    print(model.context.learner, list(model.tastes.stored["weights"]))
    ways = {"`Reranker.rerank`, with the rows to log": in_python, "`/rerank`, recording": over_http}
    show("Personal pages", [{"Way": name} | measure(model, count) for name, measure in ways.items()])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
