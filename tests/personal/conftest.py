"""One small shop with tastes, and a model that was trained on its earlier days. All clicks are simulated."""

from types import SimpleNamespace

import pytest

import ulter
from benchmarks.personal.shop import TasteShop


def small_shop(seed, taste=1.5, sessions=900):
    shop = TasteShop(seed, taste, users=250, items=300, queries=30, shown=10)
    visits = shop.visits(sessions)
    clicks = shop.browse(visits, swapped=0.4)
    log = shop.read(clicks)
    past, recent = log.split()
    bias = ulter.calibrate(past)
    model = ulter.train(past, bias, "linear")
    later = clicks[clicks["timestamp"] > model.trained_until].merge(shop.catalogue(), on="doc_id")
    return SimpleNamespace(
        shop=shop, clicks=clicks, log=log, past=past, recent=recent, bias=bias, model=model, later=later
    )


@pytest.fixture(scope="session")
def site():
    return small_shop(0)
