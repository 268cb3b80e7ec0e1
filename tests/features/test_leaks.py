"""All clicks are simulated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import ulter
from tests.helpers import corpus
from ulter.features.leaks import find_leaks
from ulter.simulation import Users, incumbent, simulate, weak_ranker
from ulter.simulation.mishaps import rows_in, with_outcome

KEYS = ["query_id", "doc_id"]


def leaks_in(table, features=None, columns=(), **options):
    past, recent = ulter.read_log(table, features, feature_columns=columns, **options).split()
    return {name: problem.split()[0] for name, problem in find_leaks(past, recent, ulter.calibrate(past)).items()}


@pytest.mark.parametrize("seed", range(3))
def test_leaks_are_named_and_honest_features_are_not(seed):
    table = simulate(corpus(), 12_000, designs={"swap": 0.2}, seed=seed)
    rng, cut = np.random.default_rng(seed), int(0.8 * len(table))
    table["dwell"] = table["click"] * rng.exponential(30, len(table))
    table["slot"] = 1 / table["position"]
    table["first_stage_rank"] = table["original_position"]
    features = corpus().frame().assign(grade=corpus().grades, production=corpus().features @ weak_ranker(corpus()))
    for name, rows, how in (
        ("ctr_ever", table, "mean"),
        ("clicks_lately", table[cut:], "sum"),
        ("ctr_before", table[:cut], "mean"),
    ):
        features = features.join(rows.groupby(KEYS, observed=True)["click"].agg(how).rename(name), on=KEYS)
    smoothed = (features["ctr_ever"] + 0.01) / 1.02
    features = features.assign(ctr_odds=np.log(smoothed / (1 - smoothed)), ctr_rank=smoothed.rank())
    assert leaks_in(table, features, ["dwell", "slot", "first_stage_rank"]) == {
        "dwell": "seems",
        "slot": "copies",
        **dict.fromkeys(["ctr_ever", "clicks_lately", "ctr_odds", "ctr_rank"], "knows"),
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("users", [Users(), Users(trust=True), Users(eta=0.15)], ids=["plain", "trust", "flat"])
def test_an_outcome_is_caught_however_rare_and_however_written(users, seed):
    table = simulate(corpus(), 8000, users=users, designs={"shuffle": 0.3}, seed=seed)
    rng, size = np.random.default_rng(seed), len(table)
    rare = with_outcome(table, "x", (30 if users == Users() else 80) / table["click"].sum(), seed=seed)["x"] > 0
    common = with_outcome(table, "x", 0.2, seed=seed)["x"] > 0
    leaks = {
        "booked": rare * 1,
        "paid": np.where(rare, rng.uniform(5, 500, size), np.nan),
        "refund": np.where(rare, -rng.uniform(5, 500, size), 0),
        "imputed_dwell": np.where(rare, rng.normal(30, 10, size), 30),
        "boosted_price": rng.random(size) + 2 * rare,
        "state": np.where(rare, "carted", rng.choice(["new", "seen"], size)),
    }
    if users.eta == 1:
        leaks["cart_also_from_the_list"] = (common | (rng.random(size) < 0.001)) * 1
    grade = corpus().grades[rows_in(corpus(), table)]
    honest = {f"exact_match_{n}": (grade == 2) * (rng.random(size) < share) for n, share in enumerate((0.003, 0.03, 1))}
    found = leaks_in(table.assign(**leaks, **honest), columns=[*leaks, *honest], categorical=["state"])
    assert found == dict.fromkeys(leaks, "seems")


@pytest.mark.parametrize("seed", range(3))
def test_a_result_that_is_always_on_top_and_always_clicked_is_honest(seed):
    of, bias = corpus(), ulter.Bias.assume(eta=1)
    scores = incumbent(of, "hidden", seed=seed)
    log = ulter.read_log(simulate(of, 20_000, rankers=scores, designs={}, seed=seed), of.frame().assign(score=scores))
    assert not find_leaks(*log.split(), bias) and not find_leaks(*log.split())


@pytest.mark.parametrize("seed", range(3))
def test_a_conversion_rate_over_the_whole_log_is_caught(seed):
    table = simulate(corpus(), 20_000, users=Users(conversion=0.3), seed=seed)
    features = corpus().frame().assign(grade=corpus().grades)
    for when, rows in (("ever", table), ("before", table[: int(0.8 * len(table))])):
        sums = rows.groupby(KEYS, observed=True).agg(c=("conversion", "sum"), k=("click", "sum"), n=("click", "size"))
        rates = {f"by_view_{when}": sums["c"] / sums["n"], f"by_click_{when}": sums["c"] / (sums["k"] + 1)}
        features = features.join(pd.DataFrame(rates), on=KEYS)
    assert leaks_in(table, features) == {"by_view_ever": "knows", "by_click_ever": "knows"}


@pytest.mark.parametrize("seed", range(3))
def test_running_counts_are_honest_and_a_daily_rate_that_holds_its_own_day_is_not(seed):
    table = simulate(corpus(), 20_000, users=Users(conversion=0.3), seed=seed)
    by_result, day = table.groupby(KEYS, observed=True), table["timestamp"].dt.floor("D")
    earlier = by_result["click"].cumsum() - table["click"]
    honest = {"clicks_so_far": earlier, "rate_so_far": (earlier + 0.1) / (by_result.cumcount() + 1)}
    today = table.groupby([*KEYS, day], observed=True)["click"].transform("mean")
    assert leaks_in(table.assign(**honest), columns=list(honest)) == {}
    assert set(leaks_in(table.assign(today=today), columns=["today"])) == {"today"}


def test_every_path_refuses_a_leak_by_name():
    table = with_outcome(simulate(corpus(), 4000).merge(corpus().frame()), "add_to_cart", 0.1)
    log, bias = ulter.read_log(table, feature_columns=["f*", "add_to_cart"]), ulter.Bias.assume(eta=1)
    past, recent = log.split()
    leaky = ulter.train(past, bias, "linear", not_leaks=["add_*"])

    class Opaque:
        def __init__(self, column):
            self.predict = lambda frame: frame[column]

    outside = Ridge().fit(table[["f1", "add_to_cart"]], table["click"])
    for work in (
        lambda: ulter.study(log),
        lambda: ulter.train(past, bias),
        lambda: ulter.train(past, None, "naive"),
        *(
            lambda model=model: ulter.compare(model, None, recent, bias)
            for model in (leaky, outside, Opaque("add_to_cart"))
        ),
    ):
        with pytest.raises(ulter.DataError, match="The feature add_to_cart seems to be known only after the click"):
            work()
    assert ulter.compare(Opaque("f1"), None, recent, bias).lift > 0
    assert ulter.compare(leaky, None, recent, bias, not_leaks="add_to_cart").lift > 0


def test_the_three_calls_refuse_a_rate_that_holds_the_holdout():
    table = simulate(corpus(), 8000)
    rate = table.groupby(KEYS, observed=True)["click"].mean().rename("ctr")
    past, recent = ulter.read_log(table, corpus().frame().join(rate, on=KEYS)).split()
    bias = ulter.calibrate(past)
    with pytest.raises(ulter.DataError, match="ctr knows the holdout's clicks"):
        ulter.compare(ulter.train(past, bias, "linear"), None, recent, bias)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_leak_is_caught_among_far_more_clicks_than_the_sample_holds(seed, monkeypatch):
    monkeypatch.setattr("ulter.features.leaks.MOST_SAMPLED", 50)
    table, rng = simulate(corpus(), 12_000, designs={"swap": 0.2}, seed=seed), np.random.default_rng(seed)
    carted = rng.choice(table.index[(table["click"] == 1) & (table["position"] > 4)], 12, replace=False)
    table = table.assign(noise=rng.random(len(table)), carted=table.index.isin(carted).astype(int))
    assert leaks_in(table, columns=["noise", "carted"]) == {"carted": "seems"}
