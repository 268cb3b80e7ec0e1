"""One log from `intervene` measures the curve and reaches below the page. All clicks are simulated."""

from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import Lookup, corpus
from ulter.ranks import dcg
from ulter.serving import draw_order, intervene

QUERIES, CANDIDATES, SHOWN = 20, 20, 5
OF = corpus(QUERIES, CANDIDATES)
APPEAL = 0.1 + 0.4 * OF.grades.reshape(QUERIES, CANDIDATES)
LOOKED_AT = 1 / np.arange(1, SHOWN + 1)
TRUTH = Lookup(OF, OF.grades + 1e-3 * np.random.default_rng(0).random(len(OF.grades)))


@cache
def logged(pages, seed):
    """The first stage keeps the corpus's order, which knows nothing of appeal."""
    rng = np.random.default_rng(seed)
    docs = np.asarray(OF.doc_ids).reshape(QUERIES, CANDIDATES).tolist()
    rows = []
    for number, query in enumerate(rng.integers(QUERIES, size=pages)):
        page = intervene(docs[query], number, "swap+explore", 0.4, salt=f"salt{seed}", cutoff=SHOWN)
        for row, looked_at in zip(page.rows, LOOKED_AT, strict=True):
            is_clicked = rng.random() < looked_at * APPEAL[query, row["original_position"] - 1]
            rows.append(row | {"query_id": OF.query_ids[query], "click": int(is_clicked)})
    return ulter.read_log(pd.DataFrame(rows), OF.frame())


def true_lift(depth):
    appeal = APPEAL[:, :depth].ravel()
    offsets = np.arange(0, len(appeal) + 1, depth)
    first_stage = -np.arange(len(appeal), dtype=float)
    return (dcg(appeal, appeal, offsets) - dcg(first_stage, appeal, offsets)).mean()


def test_half_of_the_share_swaps_and_the_rest_can_reach_every_rank():
    draws = [draw_order(CANDIDATES, number, "swap+explore", 0.4, "salt", SHOWN) for number in range(5000)]
    kinds = Counter(fields["intervention"] for _, fields in draws)
    assert kinds["swap"] == pytest.approx(1000, abs=100)
    assert kinds["explore"] == pytest.approx(1000, abs=100)
    explored = {order[-1] for order, fields in draws if fields["intervention"] == "explore"}
    assert explored == set(range(SHOWN, CANDIDATES))


def test_one_log_gives_the_true_curve_and_the_true_lift_below_the_page():
    errors, half_widths = [], []
    for seed in range(3):
        log = logged(12_000, seed)
        bias = ulter.calibrate(log)
        np.testing.assert_allclose(bias.alpha[0], LOOKED_AT, atol=0.1)
        verdict = ulter.compare(TRUTH, None, log, bias)
        assert verdict.promote
        assert verdict.depth > 2 * SHOWN
        errors.append(verdict.lift - true_lift(verdict.depth))
        half_widths.append((verdict.high - verdict.low) / 2)
    # One interval in twenty misses, so the logs are taken together.
    assert abs(sum(errors)) < np.linalg.norm(half_widths)


@pytest.mark.parametrize("seed", range(3))
def test_the_judged_depth_grows_with_the_evidence(seed):
    bias = ulter.calibrate(logged(12_000, seed))
    depths = [ulter.compare(TRUTH, None, logged(pages, seed), bias).depth for pages in (300, 2000, 12_000)]
    assert depths[0] < depths[1] < depths[2]
