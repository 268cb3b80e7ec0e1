"""A case for each public name. It makes its arguments, and returns the call that is to be timed.

python -m benchmarks.interfaces.functions CASE FOLDER PAGES   prints the call's CPU seconds
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

import ulter
from ulter import serving

Call = Callable[[], object]
SALT = "the benchmark's"


class Cases:
    """Nothing of ulter's is loaded before a case asks for it, so a call pays for what it alone needs."""

    def __init__(self, folder: Path, pages: int) -> None:
        self.folder = folder
        self.pages = pages

    def _log(self) -> "ulter.ClickLog":
        return ulter.read_log(self.folder / "data/clicks", self.folder / "data/features", categorical=["brand"])

    def _model(self) -> "ulter.Ranker":
        return ulter.Ranker.load(self.folder / "ranker.json")

    def _arrays(self) -> tuple[object, ...]:
        shown = pd.read_parquet(self.folder / "shown.parquet")
        X = shown.filter(regex=r"^f\d").fillna(0).to_numpy()
        return X, shown["click"], shown["impression_id"], 1 / shown["position"]

    def read_log(self) -> Call:
        return self._log

    def split(self) -> Call:
        return self._log().split

    def study(self) -> Call:
        log = self._log()
        return lambda: ulter.study(log)

    def calibrate(self) -> Call:
        log = self._log()
        return lambda: ulter.calibrate(log).to_frame()

    def assume(self) -> Call:
        return lambda: ulter.Bias.assume(eta=1).to_frame()

    def plan(self) -> Call:
        log = self._log()
        return lambda: ulter.plan(log)

    def labels(self) -> Call:
        log = self._log()
        bias = ulter.calibrate(log)
        return lambda: ulter.labels(log, bias, features=True)

    def train(self) -> Call:
        log = self._log()
        bias = ulter.calibrate(log)
        return lambda: ulter.train(log, bias)

    def compare(self) -> Call:
        past, recent = self._log().split()
        bias = ulter.calibrate(past)
        model = self._model()
        return lambda: ulter.compare(model, None, recent, bias).to_dict()

    def load_and_save(self) -> Call:
        return lambda: self._model().save(self.folder / "copy.json")

    def predict(self) -> Call:
        return partial(self._model().predict, pd.read_parquet(self.folder / "rows.parquet"))

    def explain(self) -> Call:
        return partial(self._model().explain, pd.read_parquet(self.folder / "rows.parquet"))

    def remember(self) -> Call:
        return partial(self._model().remember, self._log())

    def rerank(self) -> Call:
        """A twentieth of the pages, each with a click."""
        rows = pd.read_parquet(self.folder / "rows.parquet").head(self.pages // 2)
        records = rows.drop(columns=["impression_id", "first_stage_position"]).to_dict("records")

        def serve() -> None:
            reranker = ulter.Reranker.load(self.folder / "ranker.json", design="auto", salt=SALT)
            for first in range(0, len(records), 10):
                results = records[first : first + 10]
                reranker.rerank(results, impression_id=first, query_id=results[0]["query_id"], user_id=first % 997)
                reranker.feedback(impression_id=first, doc_id=results[0]["doc_id"], type="click")
            reranker.status()

        return serve

    def judge_online(self) -> Call:
        return lambda: ulter.judge_online(self.folder / "test.parquet")

    def svm(self) -> Call:
        X, *feedback = self._arrays()
        return lambda: ulter.PropensitySVMRank().fit(X, *feedback).score(X, *feedback)

    def write_proprank(self) -> Call:
        arrays = self._arrays()
        return lambda: ulter.write_proprank(self.folder / "train.dat", *arrays)

    def read_proprank(self) -> Call:
        path = self.folder / "train.dat"
        if not path.exists():
            self.write_proprank()()
        return lambda: ulter.read_proprank(path)

    def read_letor(self) -> Call:
        return lambda: ulter.read_letor(self.folder / "graded.txt").frame()

    def intervene(self) -> Call:
        return lambda: [serving.intervene(range(10), page, salt=SALT) for page in range(self.pages)]

    def draw_order(self) -> Call:
        return lambda: [serving.draw_order(10, page, "shuffle", 1.0, SALT) for page in range(self.pages)]

    def no_intervention(self) -> Call:
        return lambda: [serving.no_intervention(10) for _ in range(self.pages)]

    def interleave(self) -> Call:
        rankings = list(range(10)), list(range(14, 4, -1))
        return lambda: [serving.interleave(*rankings, page, salt=SALT) for page in range(self.pages)]

    def wrong_setting(self) -> Call:
        log = self._log()
        return _refusal(lambda: ulter.study(log, learner="magic"), ulter.SettingsError)

    def wrong_last_row(self) -> Call:
        clicks = pd.read_parquet(self.folder / "data/clicks").astype({"position": str})
        clicks.loc[clicks.index[-1], "position"] = "last"
        return _refusal(lambda: ulter.read_log(clicks), ulter.DataError)

    def nothing_randomised(self) -> Call:
        log = ulter.read_log(pd.read_parquet(self.folder / "data/clicks").query("intervention == 'none'"))
        return _refusal(lambda: ulter.calibrate(log), ulter.CalibrationError)


def _refusal(call: Call, expected: type[Exception]) -> Call:
    def refused() -> Exception:
        try:
            call()
        except expected as error:
            return error
        raise AssertionError(f"There was no {expected.__name__}.")

    return refused


# By the public names that each one times.
FUNCTIONS = {
    "read_log": Cases.read_log,
    "ClickLog.split": Cases.split,
    "study": Cases.study,
    "calibrate": Cases.calibrate,
    "Bias.assume": Cases.assume,
    "plan": Cases.plan,
    "labels": Cases.labels,
    "train": Cases.train,
    "compare, Verdict": Cases.compare,
    "Ranker.load, save": Cases.load_and_save,
    "Ranker.predict": Cases.predict,
    "Ranker.explain": Cases.explain,
    "Ranker.remember": Cases.remember,
    "Reranker": Cases.rerank,
    "judge_online": Cases.judge_online,
    "PropensitySVMRank": Cases.svm,
    "write_proprank": Cases.write_proprank,
    "read_proprank": Cases.read_proprank,
    "read_letor": Cases.read_letor,
    "intervene, Page": Cases.intervene,
    "draw_order": Cases.draw_order,
    "no_intervention": Cases.no_intervention,
    "interleave": Cases.interleave,
    "SettingsError, UlterError": Cases.wrong_setting,
    "DataError": Cases.wrong_last_row,
    "CalibrationError": Cases.nothing_randomised,
}

if __name__ == "__main__":
    name, folder, pages = sys.argv[1:]
    timed = FUNCTIONS[name](Cases(Path(folder), int(pages)))
    began = time.process_time()
    timed()
    print(time.process_time() - began)
