"""A recorded page is explained as it was served, though the live memory has moved on. All clicks are simulated."""

import numpy as np
import pytest

import ulter
from tests.service.test_auto import SHOWN, START, live, model
from tests.service.traffic import tell
from ulter.service.past_pages import PastPage
from ulter.service.request import view_of
from ulter.service.results import Results, Search


def recorded(reranker, site, recorder, arm):
    """Serves and records pages until one is in this arm."""
    view = view_of(START + 200 * site.pages // 10, limit=SHOWN, context={"market": "de"})
    for user in range(1000):
        page = reranker.serve(Results.of(site.results(0)), Search(f"r{user}", "0", f"u{user}"), view)
        recorder.add_page(page)
        if page.arm == arm:
            recorder.flush()
            return page
    raise AssertionError(f"Nobody is in the arm {arm}.")


def test_the_parts_add_up_to_the_scores_that_the_page_had(recorder):
    site, reranker = live()
    site.browse(reranker, 1200)
    page = recorded(reranker, site, recorder, "champion")
    site.browse(reranker, 200)

    past = PastPage.find(recorder.folder, page.search.impression_id)
    ids, parts = past.explained(model())
    assert past.version == 1
    assert ids["doc_id"].tolist() == [page.results.doc_ids[place] for place in page.shown]
    np.testing.assert_allclose(parts.sum(axis=1), page.scores, atol=1e-5)
    assert {"match", "(memory)", "(exploration)"} <= set(parts.columns)

    tell(recorder, page.search.impression_id, ids["doc_id"][0])
    recorder.flush()
    assert ulter.read_log(recorder.folder).feature_names == ["match"]


def test_a_page_with_no_scores_and_an_unknown_one_are_named(recorder):
    site, reranker = live()
    page = recorded(reranker, site, recorder, "control")
    with pytest.raises(ulter.DataError, match="first stage's order"):
        PastPage.find(recorder.folder, page.search.impression_id)
    with pytest.raises(ulter.DataError, match="no page with the impression_id other"):
        PastPage.find(recorder.folder, "other")
