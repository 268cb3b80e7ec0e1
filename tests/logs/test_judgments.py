"""Graded judgments, joined to a log. All clicks are simulated."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.config import Settings
from ulter.export.judgment_lists import GRADED, TO_TRAIN_ON, label_files
from ulter.ops.data.judgments import graded_results
from ulter.simulation import simulate
from ulter.sources.judgment_files import GRADE, read_judgments
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import sources_of

OF = corpus(24)
AWKWARD = {
    "query_id": lambda rows: '+size "dress", ' + rows["query_id"].astype(str),
    "doc_id": lambda rows: "=50% #" + rows["doc_id"].astype(str),
}
PLAIN = OF.frame()[["query_id", "doc_id"]].assign(grade=OF.grades)


@cache
def log_of(awkward=False):
    names = AWKWARD if awkward else {}
    features = OF.frame().assign(**names, brand=np.resize(["a", "b", "c"], len(OF.grades)))
    return ulter.read_log(simulate(OF, 3000).assign(**names), features, categorical=["brand"])


def joined(folder, log=None):
    log = log or log_of()
    return graded_results(sources_of(folder, ""), log, log.feature_names, Settings())


def grades_of(rows, column="grade"):
    return rows.set_index(["query_id", "doc_id"])[column].to_dict()


@cache
def labels():
    return ulter.labels(log_of(awkward=True), ulter.Bias.assume(eta=1), features=True)


@pytest.mark.parametrize("kind", [*TO_TRAIN_ON, *GRADED])
def test_everything_that_labels_writes_is_read_back(tmp_path, kind):
    for ending, content in label_files(labels(), kind, 0)[0].items():
        (tmp_path / f"{kind}{ending}").write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / ".written").write_bytes(label_files(labels(), "parquet")[0][".parquet"])
    written = pd.read_parquet(tmp_path / ".written")
    rows = joined(tmp_path, log_of(awkward=True)).rows
    assert grades_of(rows, GRADE) == grades_of(written)
    assert grades_of(rows, "brand") == grades_of(written, "brand")
    assert grades_of(rows, "f2") == pytest.approx(grades_of(written, "f2"))


def test_quepid_gets_its_own_guard_a_leading_space():
    first_row = label_files(labels(), "quepid")[0][".csv"].splitlines()[1]
    assert first_row.startswith('" +size')
    assert "'" not in first_row


def ranklib(comment, heading=""):
    number = pd.factorize(PLAIN["query_id"])[0] + 1
    rows = PLAIN.assign(qid=number).to_dict("records")
    headings = dict.fromkeys(heading.format(**row) for row in rows)
    return "\n".join([*headings, *(("{grade:.0f}\tqid:{qid}\t# " + comment).format(**row) for row in rows)])


FILES = {
    "score.csv": PLAIN.rename(columns={"grade": "score"}).to_csv(index=False),
    "commented.txt": ranklib("{doc_id}\t{query_id}"),
    "headed.txt": ranklib("{doc_id} Some Title", "# qid:{qid}: {query_id}*1"),
    "qrels.txt": "".join(f"{row.query_id} Q0 {row.doc_id} {row.grade:.0f}\n" for row in PLAIN.itertuples()),
}


@pytest.mark.parametrize("name", FILES)
def test_judgments_as_other_tools_write_them(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert grades_of(joined(tmp_path).rows, GRADE) == grades_of(PLAIN)


def test_the_share_that_matches_is_given(tmp_path):
    PLAIN.assign(doc_id=PLAIN["doc_id"].where(PLAIN.index < 180, "x" + PLAIN["doc_id"])).to_csv(tmp_path / "a.csv")
    assert joined(tmp_path).coverage == "180 of 240 judgments (75%)"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            PLAIN.assign(doc_id=PLAIN["doc_id"].where(PLAIN.index < 3, "x" + PLAIN["doc_id"])),
            r"only 3 of 240 judgments \(1%\).*237 have no features",
        ),
        (PLAIN.assign(query_id=PLAIN["query_id"].mask(PLAIN.duplicated("query_id"))), "216 have an empty query"),
        (PLAIN.drop_duplicates("query_id").assign(grade=1), "24 are alone in their query"),
        (PLAIN.assign(grade=1), "every order is ideal"),
    ],
)
def test_judgments_that_say_little_of_a_ranker_are_refused(tmp_path, rows, message):
    rows.to_csv(tmp_path / "judged.csv", index=False)
    with pytest.raises(ulter.DataError, match=message):
        joined(tmp_path)


def test_a_letor_file_with_other_features_is_refused(tmp_path):
    (tmp_path / "judged.txt").write_text("1 qid:a 1:0.5\n0 qid:a 1:0.1\n")
    with pytest.raises(ulter.DataError, match="lacks the features brand, f2.*judgment_features"):
        joined(tmp_path)


@pytest.mark.parametrize(
    ("comments", "ids"),
    [
        (["4101 red kettle", "977 red kettle"], ["4101", "977"]),
        (["docid = GX1 inc = 1", "docid = GX2 inc = 1"], ["GX1", "GX2"]),
        (["doc_id:7", "doc_id:8"], ["7", "8"]),
        (["red kettle", "red kettle"], ["d0", "d1"]),
    ],
)
def test_letor_ids_come_from_the_comment(tmp_path, comments, ids):
    (tmp_path / "train.txt").write_text("".join(f"1 qid:1 1:2.5 # {comment}\n" for comment in comments))
    assert ulter.read_letor(tmp_path / "train.txt").doc_ids.tolist() == ids


def test_letor_files_share_their_queries_and_their_features(tmp_path):
    (tmp_path / "a.txt").write_text("2 qid:1 1:0.5 2:0.25\n")
    (tmp_path / "b.txt").write_text("0 qid:1 1:0.125\n")
    settings = Settings(judgment_features=["f3", "f4"])
    rows = graded_results(sources_of(tmp_path, ""), log_of(), ["f3", "f4"], settings).rows
    assert rows[[GRADE, "f3", "f4"]].to_numpy().tolist() == [[2, 0.5, 0.25], [0, 0.125, 0]]


def read_table(tmp_path, last_line):
    (tmp_path / "judged.csv").write_text(f"query,docid,rating\nred lamp,a 1,3\n{last_line}\n", encoding="utf-8")
    return read_judgments(sources_of(tmp_path, ""), ReadOptions(), [], str)


@pytest.mark.parametrize("line", ["Total,,7", ",Total,7", "Average,,1.5", ",,7"])
def test_a_row_of_totals_is_refused(tmp_path, line):
    with pytest.raises(ulter.DataError, match="is empty in 1 row .first: line 3"):
        read_table(tmp_path, line)


@pytest.mark.parametrize("line", ["red\u00a0lamp,a\u202f1,3", "\u200bred lamp,a 1\ufeff,3"])
def test_a_character_that_looks_like_a_space_or_like_nothing_makes_no_other_id(tmp_path, line):
    assert read_table(tmp_path, line).to_numpy().tolist() == [[3, "red lamp", "a 1"]] * 2
