"""A simulated shop whose replicas share only a Valkey and a registry. The nightly run has a workspace of its own."""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import pandas as pd

import ulter
from benchmarks.personal.shop import CATEGORIES, TasteShop
from benchmarks.replicas.servers import Replica, ValkeyServer, seconds_until
from ulter.ops.data.pulling import pull
from ulter.ops.registry import tracking
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import Registry
from ulter.ops.shared.opening import shared_store
from ulter.ops.visitor_file import write_visitors
from ulter.ops.workspace import Workspace
from ulter.service.published import CONTROLLER
from ulter.sources.record_format import RECORD_FOLDER

SHOWN, QUERIES = 10, 30
SHOP = TasteShop(0, 1.5, users=250, items=300, queries=QUERIES, shown=SHOWN)
SETTINGS = f'categorical = {json.dumps(CATEGORIES)}\n[serving]\ndesign = "auto"\n'
SALT = "the same on every replica"


@cache
def past() -> tuple[pd.DataFrame, ulter.ClickLog, ulter.Ranker]:
    """The shop's clicks so far, as a table and as a log, and the champion that was trained on them."""
    clicks = SHOP.browse(SHOP.visits(1200), swapped=0.4)
    log = SHOP.read(clicks)
    model = ulter.train(log, ulter.calibrate(log), "linear")
    return clicks, log, replace(model, rerank_depth=len(SHOP.results(0)))


class Site:
    """Make one with `running_site`."""

    def __init__(self, folder: Path, valkey: ValkeyServer, stack: ExitStack) -> None:
        self.valkey = valkey
        self.nightly = Workspace.create(folder / "nightly", SETTINGS)
        self._folder = folder
        self._stack = stack
        _, log, model = past()
        registry = Registry(self.nightly)
        run = tracking.start_run(registry.client, self.nightly, "none")
        registry.client.log_artifacts(run, str(package(model, {}, self.nightly.private(run))), "model")
        registry.add(run, {"data_version": "none", "rerank_depth": str(model.rerank_depth)}, "")
        registry.promote(1, "")
        self._registry = registry.client.tracking_uri
        write_visitors(self.nightly, log, [model])

    def replica(self, **env: str) -> Replica:
        """Started, and not yet ready."""
        folder = self._folder / f"replica-{uuid.uuid4().hex[:6]}"
        replica = Replica(folder, SETTINGS, {"MLFLOW_TRACKING_URI": self._registry, "ULTER_SALT": SALT} | env)
        SHOP.catalogue().to_csv(folder / "data/features/items.csv", index=False)
        self._stack.callback(replica.start().stop)
        return replica

    def three_replicas(self) -> list[Replica]:
        """All are ready, and the first decides."""
        first = self.replica()
        seconds_until(self.lease)
        replicas = [first, self.replica(), self.replica()]
        for replica in replicas:
            replica.wait_for()
        return replicas

    def pulled(self, kind: str) -> pd.DataFrame:
        """Every row of the record's files of this kind, after a pull. Nothing is joined, so a repeat would show."""
        pull(self.nightly)
        return pd.concat(map(pd.read_parquet, (self.nightly.root / RECORD_FOLDER).glob(f"{kind}-*")))

    def pages_at_last_save(self) -> int:
        """How many the controller had counted."""
        return json.loads(shared_store(self.nightly).read(CONTROLLER))["counts"][0]

    def lease(self) -> bytes | None:
        return self.valkey.client.get("ulter:ulter-ranker:lease")


@contextmanager
def running_site(folder: Path) -> Iterator[Site]:
    with ExitStack() as stack:
        valkey = ValkeyServer(folder)
        stack.callback(valkey.kill)
        stack.enter_context(patch.dict(os.environ, ULTER_STREAM=valkey.address))
        yield Site(folder, valkey, stack)


def request(user: str, query: str = "query-0", results_of: int = 0) -> dict:
    ids = {"impression_id": uuid.uuid4().hex, "query_id": query, "user_id": user}
    return ids | {"limit": SHOWN, "results": SHOP.results(results_of)}


def click(asked: dict, doc_id: str) -> dict:
    return {"impression_id": asked["impression_id"], "doc_id": doc_id, "type": "click"}


def champions_page(replica: Replica, query: str, **more: object) -> tuple[dict, dict[str, float]]:
    """A request of a stranger who is not in the control group, and its scores."""
    for _ in range(100):
        asked = request(uuid.uuid4().hex, query) | more
        page = replica.client.post("/rerank", json=asked).raise_for_status().json()
        if page["version"]:
            return asked, {result["doc_id"]: result["score"] for result in page["results"]}
    raise RuntimeError("Everybody is in the control group.")


def scores(replica: Replica, query: str) -> dict[str, float]:
    """Of all results but the top one. They are asked for as a later page, from which nothing is learnt."""
    return champions_page(replica, query, offset=1, limit=None)[1]


class Load(threading.Thread):
    """Sends one replica pages at a steady rate, each with one click, until it is stopped.

    Attributes:
        pages, clicks: by impression, when the replica's 200 came.
        seconds: how long each page took.
    """

    def __init__(self, replica: Replica, pages_a_second: float) -> None:
        super().__init__(daemon=True)
        self.pages: dict[str, float] = {}
        self.clicks: dict[str, float] = {}
        self.seconds: list[float] = []
        self.failures = 0
        self._replica = replica
        self._pause = 1 / pages_a_second
        self._stopping = threading.Event()
        self.start()

    def run(self) -> None:
        rng = np.random.default_rng(0)
        due = time.monotonic()
        while not self._stopping.wait(max(due - time.monotonic(), 0)):
            due += self._pause
            query = int(rng.integers(1, QUERIES))
            try:
                self._visit(request(uuid.uuid4().hex, f"query-{query}", query), int(rng.integers(SHOWN)))
            except httpx.HTTPError:
                self.failures += 1

    def _visit(self, asked: dict, slot: int) -> None:
        client = self._replica.client
        began = time.monotonic()
        page = client.post("/rerank", json=asked).raise_for_status().json()
        self.pages[asked["impression_id"]] = time.monotonic()
        self.seconds.append(time.monotonic() - began)
        client.post("/feedback", json=click(asked, page["results"][slot]["doc_id"])).raise_for_status()
        self.clicks[asked["impression_id"]] = time.monotonic()

    def stop(self) -> None:
        self._stopping.set()
        self.join()
