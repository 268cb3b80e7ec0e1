"""Pages and feedback for a recorder, without HTTP."""

import time

import ulter
from ulter.service.results import Results, Search
from ulter.sources.record_format import Feedback


def serve(recorder, impression, results=None, reranker=None, query_id="lamp", **search):
    results = results or [{"doc_id": doc, "bm25": 3.5 - rank} for rank, doc in enumerate("abc")]
    page = (reranker or ulter.Reranker()).serve(Results.of(results), Search(impression, query_id, **search))
    recorder.add_page(page)
    return page


def tell(recorder, impression, doc, kind="click", value=None):
    recorder.add_event(Feedback(impression, time.time_ns() // 1000, doc, kind, value))


def table(log):
    rows = log.rows()
    return log.frame_of(rows.candidate).assign(click=rows.click, conversion=rows.conversion, position=rows.position)
