"""The scorer and the service, for 100 results, 46 features and 200 trees. Features are synthetic, and clicks simulated.

python -m benchmarks.serving [scorer] [service] [learning] [soak]

The service runs on one core, and the load comes from this process on another.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np
import onnxruntime
import orjson
import psutil
import pyarrow.dataset
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import ulter
from benchmarks.common import show
from ulter.export.bundle import bundle
from ulter.ops.processes.processes import LOOPBACK, free_port, tethered
from ulter.ops.registry import tracking
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.ranking.learners.boosting import start_booster, stored_trees
from ulter.scoring import FormScorer
from ulter.simulation import simulate, synthetic_corpus

RESULTS, FEATURES, TREES, LEAVES = 100, 46, 200, 31
CORPUS = synthetic_corpus(200, RESULTS, FEATURES)
LISTS = [rows for _, rows in CORPUS.frame().groupby("query_id")]
SCORER_TURNS = 15
PEER = "LightGBM, an array"
CONNECTIONS, TURNS, TURN_SECONDS = 4, 5, 3
BASELINE = "Only parsing the body, with orjson"
SOAK_SECONDS, SOAK_RATE, MOVES = 600, 100, 11


def models(*, measured: bool = False) -> tuple[ulter.Ranker, lightgbm.Booster]:
    """A trained linear model, with memory and list ranks in its context form, plus the same trees in both forms."""
    log = ulter.read_log(simulate(CORPUS, 4000, designs={"swap": 0.5} if measured else {}), CORPUS.frame())
    model = ulter.train(log, ulter.calibrate(log) if measured else ulter.Bias.assume(eta=1), "linear")
    assert model.context
    columns = CORPUS.frame()[model.features].to_numpy(np.float32)
    booster = start_booster(columns, {"num_leaves": LEAVES}, label=CORPUS.grades)
    for _ in range(TREES):
        booster.update()
    trees = stored_trees(booster)
    return replace(model, trees=trees, context=replace(model.context, trees=trees)), booster


def scorer() -> None:
    model, booster = models()
    frames = [rows[model.features] for rows in LISTS]
    arrays = [np.ascontiguousarray(frame, np.float32) for frame in frames]
    pages = [rows.assign(first_stage_position=range(1, RESULTS + 1)) for rows in LISTS]
    records = [rows.to_dict("records") for rows in LISTS]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # The peers get the trees alone; ulter also adds a term for each feature.
    flat = [{"edges": [], "values": [0.0], "missing": 0.0}] * len(model.terms)
    graph = bundle(replace(model, terms=flat), "onnx", name="trees", depth=RESULTS)["model.onnx"]
    session, plain, reranker = (
        onnxruntime.InferenceSession(graph, options),
        FormScorer(model.parts()),
        ulter.Reranker(model),
    )
    np.testing.assert_allclose(
        session.run(None, {"numbers": arrays[0]})[0][:, 0], booster.predict(arrays[0]), atol=1e-4
    )
    ways: dict[str, tuple[Callable[[Any], object], list[Any]]] = {
        "ulter, an array": (model.score_matrix, arrays),
        "ulter, `predict` on a frame": (model.predict, frames),
        "The same, with context": (model.predict, pages),
        "`Reranker.rerank`, with context and the rows to log": (
            lambda results: reranker.rerank(results, impression_id=1, query_id=results[0]["query_id"]),
            records,
        ),
        "The NumPy copy that plain MLflow loads, an array": (plain.score_inputs, arrays),
        PEER: (lambda array: booster.predict(array, num_threads=1), arrays),
        "ONNX Runtime, an array": (lambda array: session.run(None, {"numbers": array}), arrays),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(SCORER_TURNS):
        for name, (score, inputs) in ways.items():
            spent = timeit.timeit(lambda: list(map(score, inputs)), number=1, timer=time.process_time)  # noqa: B023
            seconds[name].append(spent / len(inputs))
    rows = []
    for name, own in seconds.items():
        low, median, high = np.quantile(np.divide(seconds[PEER], own), [0.25, 0.5, 0.75])
        speed = f"{median:.1f} ({low:.1f} to {high:.1f})"
        rows.append({"Scorer": name, "Milliseconds": f"{1000 * np.median(own):.2f}", "Times LightGBM's speed": speed})
    show(f"One list: the median of {SCORER_TURNS} turns, and the quartiles", rows)


async def only_parse(request: Request) -> Response:
    orjson.loads(await request.body())
    return Response(b"{}", media_type="application/json")


PARSER = Starlette(routes=[Route("/rerank", only_parse, methods=["POST"]), Route("/", lambda _: Response())])


class Caller:
    """A bare HTTP client, so that the load costs little to make."""

    BODIES = [
        orjson.dumps(
            {"query_id": rows["query_id"].iloc[0], "results": rows.drop(columns="query_id").to_dict("records")}
        )
        for rows in LISTS
    ]

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def post(self, path: bytes, body: bytes) -> bytes:
        self.socket.sendall(
            b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (path, len(body), body)
        )
        status, *headers = iter(self.reader.readline, b"\r\n")
        length = next(int(line[15:]) for line in headers if line.lower().startswith(b"content-length:"))
        answer = self.reader.read(length)
        assert b" 200 " in status, answer
        return answer

    def rerank(self, impression: str, number: int) -> bytes:
        body = self.BODIES[number % len(self.BODIES)]
        return self.post(b"/rerank", b'{"impression_id":"%s",%s' % (impression.encode(), body[1:]))


def latencies(port: int) -> list[float]:
    caller, found, name, end = Caller(port), [], os.urandom(4).hex(), time.perf_counter() + TURN_SECONDS
    while (began := time.perf_counter()) < end:
        caller.rerank(f"{name}-{len(found)}", len(found))
        found.append(time.perf_counter() - began)
    return found


def pin(process: psutil.Process, core: int) -> None:
    for own in (process, *process.children(recursive=True)):
        for thread in own.threads():
            os.sched_setaffinity(thread.id, {core})


@contextmanager
def recording_service(
    versions: list[ulter.Ranker], design: str = "swap", prepare: Callable[[Workspace], None] | None = None
) -> Iterator[tuple[int, psutil.Process, Registry]]:
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace.create(folder, f'[serving]\ndesign = "{design}"\n')
        if prepare:
            prepare(workspace)
        registry, port = Registry(workspace), free_port()
        for model in versions:
            run = tracking.start_run(registry.client, workspace, "none")
            registry.client.log_artifacts(run, str(package(model, {}, workspace.private(run))), "model")
            registry.add(run, {"data_version": "none", "rerank_depth": str(RESULTS)}, "")
        registry.promote(1, "")
        command = [sys.executable, "-m", "ulter", "-C", folder, "serve", "--record", "--port", str(port)]
        with psutil.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                yield port, process, registry
            finally:
                if process.poll() is None:
                    process.terminate()


def service() -> None:
    parser_port, model = free_port(), models()[0]
    arguments = ["-m", "uvicorn", "benchmarks.serving:PARSER", "--port", str(parser_port), "--app-dir", "."]
    with (
        recording_service([replace(model, context=None)]) as (plain_port, plain, _),
        recording_service([model]) as (context_port, with_context, _),
        tethered([*arguments, "--no-access-log", "--no-proxy-headers", "--log-level", "error"]) as parser,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        parser.wait_until_it_answers(parser_port, "/")
        pin(psutil.Process(), 0)
        for server in (plain, with_context, psutil.Process(parser.process.pid)):
            pin(server, 1)
        ports = {BASELINE: parser_port, "`/rerank`, recording": plain_port, "The same, with context": context_port}
        rates: dict[str, list[float]] = {name: [] for name in ports}
        alone: dict[str, list[float]] = {name: [] for name in ports}
        for _ in range(TURNS):
            for name, port in ports.items():
                rates[name].append(sum(map(len, pool.map(latencies, [port] * CONNECTIONS))) / TURN_SECONDS)
                alone[name] += latencies(port)
                time.sleep(1)  # the record is written before the next one's turn
        os.sched_setaffinity(0, {0, 1})
    rows = [
        {"Endpoint": name, "Requests a second": f"{np.median(rates[name]):,.0f}"}
        | {"Against parsing": f"{np.median(np.divide(rates[name], rates[BASELINE])):.2f}"}
        | {f"p{share}": f"{1000 * np.percentile(alone[name], share):.1f} ms" for share in (50, 99)}
        for name in ports
    ]
    show(f"Rates from {CONNECTIONS} connections, and times from one", rows)


def cpu_milliseconds(port: int, process: psutil.Process, pages: int) -> float:
    """For one page and its click, in all of the service's processes.

    Few pages of the control group get a click, so that the group soon shrinks to its smallest.
    """

    def used() -> float:
        return sum(sum(own.cpu_times()[:2]) for own in (process, *process.children(recursive=True)))

    caller, name, before = Caller(port), os.urandom(4).hex(), used()
    for number in range(pages):
        answer = orjson.loads(caller.rerank(f"{name}-{number}", number))
        if answer["version"] or number % 2:
            click = {"impression_id": f"{name}-{number}", "doc_id": answer["results"][0]["doc_id"], "type": "click"}
            caller.post(b"/feedback", orjson.dumps(click))
    time.sleep(1)  # until the record is written
    return 1000 * (used() - before) / pages


def learning() -> None:
    model = models(measured=True)[0]
    with recording_service([model]) as swapping, recording_service([model], "auto") as learning:
        services = {'`design = "swap"`': swapping, '`design = "auto"`': learning}
        costs: dict[str, list[float]] = {name: [] for name in services}
        for _ in range(TURNS):
            for name, (port, process, _) in services.items():
                costs[name].append(cpu_milliseconds(port, process, 1000))
    rows = [{"Service": name, "CPU milliseconds": f"{np.median(own[1:]):.2f}"} for name, own in costs.items()]
    show("One page and its click, recording", rows)


def soak() -> None:
    first = models()[0]
    assert first.context
    versions = [first, replace(first, context=replace(first.context, trees=first.context.trees[:100]))]
    pages = [rows.assign(first_stage_position=range(1, RESULTS + 1)) for rows in LISTS]
    best = {number: [model.predict(page).max() for page in pages] for number, model in enumerate(versions, 1)}
    total, memory, waits, served = SOAK_SECONDS * SOAK_RATE, [], [], []
    with recording_service(versions) as (port, process, registry), ThreadPoolExecutor(1) as mover:
        caller, began = Caller(port), time.perf_counter()
        for number in range(total):
            time.sleep(max(began + number / SOAK_RATE - (time.perf_counter()), 0))
            sent, answer = time.perf_counter(), json.loads(caller.rerank(f"r{number}", number))
            waits.append(time.perf_counter() - sent), served.append(answer["version"])
            assert np.isclose(
                max(row["score"] for row in answer["results"]), best[answer["version"]][number % len(pages)]
            )
            click = {"impression_id": f"r{number}", "doc_id": answer["results"][0]["doc_id"], "type": "click"}
            caller.post(b"/feedback", orjson.dumps(click))
            move, rest = divmod(number + 1, total // (MOVES + 1))
            if not rest:
                memory.append(sum(own.memory_info().rss for own in (process, *process.children(recursive=True))))
                if move <= MOVES:
                    mover.submit(registry.rollback, "") if move == MOVES else mover.submit(
                        registry.promote, 1 + move % 2, ""
                    )
        process.terminate(), process.wait()
        folder = registry.workspace.root / "data/clicks/served"
        rows, clicks = (
            pyarrow.dataset.dataset(list(folder.glob(f"*{kind}*"))).to_table(["impression_id"])["impression_id"]
            for kind in ("pages", "feedback")
        )
        assert (len(rows), len(rows.unique()), len(clicks), len(clicks.unique())) == (RESULTS * total, *[total] * 3)
        files = len(list(folder.iterdir()))
    row = {"Requests": f"{total:,}", "Changes of version": np.count_nonzero(np.diff(served)), "Files": files}
    row |= {"p99": f"{1000 * np.percentile(waits, 99):.1f} ms", "Slowest": f"{1000 * max(waits):.0f} ms"}
    show("Every page and click is in the record once", [row | {"MB": " ".join(f"{size >> 20}" for size in memory)}])


PARTS = {"scorer": scorer, "service": service, "learning": learning, "soak": soak}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
