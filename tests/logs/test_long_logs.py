"""A log with more than `sample_rows` rows: what is sealed, what is read again, and what the sample stands for."""

import pickle
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.logs.long_logs import RESULTS, Site, assert_is_a_sample, day_of_clicks, feedback_on, rows_of
from tests.logs.test_faked_clicks import is_the_sellers, traffic
from ulter.arrays import hash_text
from ulter.bias.label import Label
from ulter.evaluation.outages import find_outages
from ulter.ops.data import versioning
from ulter.ops.data.cache import trim_cache
from ulter.ops.data.ingest import ingest
from ulter.ops.forgetting import forget
from ulter.ops.retention import retain
from ulter.ops.visitor_file import _with_every_visitor
from ulter.ranking.personal.replay import latest_visits
from ulter.simulation.mishaps import with_faked_searches
from ulter.sources.record_format import OFFSET
from ulter.state.correction import Correction
from ulter.state.personal.visits import Fields
from ulter.state.replay import replay, storable_queries
from ulter.state.state import State

DAYS = [day_of_clicks(day) for day in range(5)]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def own_days(site, days):
    for number, rows in enumerate(days):
        site.write(f"clicks/{number}.parquet", rows)


def memory_of(log, label="click"):
    correction = Correction(ulter.Bias.assume(eta=1), Label.named(label))
    state = State.new(correction, {"half_life_days": 3.0, "strength": 1.0, "level": 0.0}, by_query=True)
    replay(state, log, storable_queries(log))
    return state.signals[0].sums.items()


def assert_remembers_every_page(sample, whole, label="click"):
    same_time = whole.select((whole.times >= sample.times.min()) & (whole.times <= sample.times.max()))
    keys, sums = memory_of(sample, label)
    true_keys, true_sums = memory_of(same_time, label)
    np.testing.assert_array_equal(keys, true_keys)
    np.testing.assert_allclose(sums, true_sums, rtol=1e-4, atol=1e-6)


def test_a_log_that_is_short_or_undated_is_not_sampled(site):
    site.write("clicks/0.parquet", DAYS[0])
    assert site.night().unsampled is None
    own_days(site, [rows.drop(columns="timestamp") for rows in DAYS[:2]])
    assert len(site.night()) == 4000


def test_own_files_with_split_and_repeated_impressions_give_whole_ones(site):
    rows = pd.concat(DAYS[:3], ignore_index=True)
    rows["position"] -= 1
    rows["original_position"] -= 1
    rows["brand"] = "b" + (rows.index // 700).astype(str)
    is_moved = (rows["position"] > 2) & (rows.index < 1500)
    site.write("clicks/z.parquet", rows[:3003][~is_moved[:3003]])
    site.write("clicks/y.parquet", rows[3003:3502])
    site.write("clicks/a.parquet", pd.concat([rows[3502:], rows[is_moved].assign(user_id=None), rows[1500:2000]]))
    site.write("features/by_page.parquet", rows[["impression_id", "doc_id"]].assign(g=rows.index))
    settings = {"feature_columns": ["f", "brand"], "categorical": ["brand"]}
    sample = site.night(**settings)
    assert_is_a_sample(sample, site.night(0, **settings))
    assert 2500 < len(sample) <= 3000


def test_a_fault_in_any_row_is_found(site):
    broken = DAYS[0].copy()
    is_swapped = broken["intervention"] == "swap"
    broken.loc[is_swapped, "original_position"] = 1
    own_days(site, [broken, *DAYS[1:3]])
    with pytest.raises(ulter.DataError, match="0.parquet: .* not a permutation") as raised:
        site.night(1000)
    assert f" {is_swapped.sum() // RESULTS} impressions" in str(raised.value)


def test_the_record_is_joined_across_days_as_it_is_whole(site):
    first, second, third = DAYS[:3]
    for number, rows in enumerate(DAYS[:3]):
        site.record(f"{9 - number}", rows)
    site.serve("copies", first[:100])
    retried = first[100:200].assign(timestamp=second["timestamp"].iloc[500], f=9.0)
    next_page = first[200:300].assign(timestamp=second["timestamp"].iloc[600], intervention="none", **{OFFSET: RESULTS})
    next_page["doc_id"] += "-later"
    next_page["original_position"] = next_page["position"] = next_page["position"] + RESULTS
    site.serve("spanning days", pd.concat([retried, next_page, day_of_clicks(1, 60, seed=1)]))

    clicked = first[300:].query("click == 1 and conversion == 0").assign(conversion_value=20.0)
    ordered = feedback_on(clicked[:40], "conversion", "2D").assign(order_id=lambda own: "o" + own.index.astype(str))
    refunds = ordered[:20].assign(type="refund", impression_id=None, value=None, timestamp=third["timestamp"].max())
    unnamed = feedback_on(clicked[40:90], "conversion", "30h").assign(impression_id=None, user_id=clicked["user_id"])
    site.tell(
        "late",
        feedback_on(next_page[::2], "click", "1min"),
        feedback_on(first[1000:1100], "click", "2D"),
        feedback_on(first[:5], "basket", "1h"),
        feedback_on(first[:3], "click", "1h").assign(impression_id="never served"),
        ordered,
        ordered[30:].assign(impression_id=None),
        refunds,
        unnamed,
    )
    sample, whole = site.night(), site.night(0)
    assert_is_a_sample(sample, whole)
    assert_remembers_every_page(sample, whole, "value")
    midnight = second["timestamp"].max().value // 1000
    assert_remembers_every_page(sample.before(midnight), whole.before(midnight), "conversion")


def test_a_night_reads_only_its_new_files_and_equals_a_cold_one(site, tmp_path):
    cold = Site(tmp_path / "cold")
    late = feedback_on(DAYS[0].query("click == 1").assign(conversion_value=5.0), "conversion", "3D")
    for number, rows in enumerate(DAYS[:3]):
        site.record(str(number), rows)
        cold.record(str(number), rows)
    site.night()
    sealed = site.seals()
    site.delete_files()
    trim_cache(site.workspace, gigabytes=0, needed_since=0)
    for own in (site, cold):
        own.record("3", DAYS[3])
        own.tell("late purchases", late)

    def on_a_worker(work):
        return [pickle.loads(pickle.dumps(own)).run() for own in work]

    warm_log, cold_log = site.night(runner=on_a_worker), cold.night()
    assert len(site.seals() - sealed) == 1
    pd.testing.assert_frame_equal(rows_of(warm_log), rows_of(cold_log))
    np.testing.assert_array_equal(warm_log.weights, cold_log.weights)


def test_a_changed_day_a_changed_setting_and_a_damaged_seal_are_noticed(site):
    for number, rows in enumerate(DAYS[:3]):
        site.record(str(number), rows.assign(device=np.where(rows.index < 1500, "phone", "desktop")))
    clicks = site.night().size_in_files.clicks
    sealed = site.seals()
    site.tell("held up", feedback_on(DAYS[0].query("click == 0")[:7], "click", "1min"))
    assert site.night().size_in_files.clicks == clicks + 7
    assert len(site.seals() - sealed) == 1

    for path in site.workspace.private("cache").glob("*/outline/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert site.night().size_in_files.clicks == clicks + 7
    assert site.night(where={"device": "phone"}).size_in_files.rows == 4500
    with pytest.raises(ulter.SettingsError, match="no field 'market'"):
        site.night(where={"market": "de"})


def test_old_seals_shrink_and_are_made_again_if_the_log_does(site):
    days = [day_of_clicks(day, 1000) for day in (0, 1, 2, 9, 10)]
    own_days(site, days[:1])
    site.night(1000)
    own_days(site, days)
    warm = site.night(1000)
    stored = [path.stat().st_size for path in site.workspace.private("cache").glob("*-*/pieces/*/0")]
    assert len(stored) == 5
    assert min(stored) < max(stored) / 4
    for number in range(2, 5):
        del site.hashes[f"data/clicks/{number}.parquet"]
    assert_is_a_sample(site.night(1000), site.night(0))

    own_days(site, days)
    shutil.rmtree(site.workspace.private("cache"))
    pd.testing.assert_frame_equal(rows_of(site.night(1000)), rows_of(warm))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each of several sites, a fifth of its log, and all of it."""
    pairs = []
    for seed in range(3):
        site = Site(tmp_path_factory.mktemp("site"))
        rows = pd.concat([day_of_clicks(day, 4000, seed) for day in (0, 1, 2, 20)])
        site.write("clicks/all.parquet", rows.assign(sample_weight=1 + rows["impression_id"].str.endswith("0")))
        pairs.append((site.night(16_000), site.night(0)))
    return pairs


def test_weighted_sums_are_those_of_the_whole_log(samples):
    def sums(log):
        columns = [log["length"], log["clicks"], log.has_conversion, log.randomised]
        return np.array([log.weights @ column for column in columns])

    ratios = np.mean([sums(sample) / sums(whole) for sample, whole in samples], axis=0)
    np.testing.assert_allclose(ratios, 1, atol=0.06)


def test_the_sample_favours_randomised_pages_and_conversions(samples):
    for sample, whole in samples:
        assert sample.randomised.mean() > 2 * whole.randomised.mean()
        assert sample.has_conversion.mean() > 3 * whole.has_conversion.mean()
        assert sample.by_chance_alone.has_conversion.mean() < 1.5 * whole.has_conversion.mean()


def test_the_true_curve_is_measured_and_no_alarm_is_raised(samples):
    curves = []
    for sample, _ in samples:
        bias = ulter.calibrate(sample, trust=False, label="conversion")
        curves.append(bias.alpha[0])
        assert not [found for found in bias.findings if found.significant]
        assert not find_outages(sample)
    np.testing.assert_allclose(np.mean(curves, axis=0), 1 / np.arange(1, RESULTS + 1), rtol=0.25)


def test_an_open_verdict_on_a_sample_asks_for_a_larger_sample_and_not_for_traffic(samples):
    sample, _ = samples[0]
    bias = ulter.calibrate(sample, trust=False)
    model = ulter.train(sample.split()[0], bias, "linear")
    reason = ulter.compare(model, None, sample, bias, min_effective_clicks=10**6).reasons[0]
    assert "times the sample" in reason and "traffic" not in reason


def test_a_sampled_visitor_has_every_page_and_the_service_hears_of_all(samples):
    sample, whole = samples[0]
    chosen = sample.by_chance_alone
    old_days = whole.select(whole.times < np.median(whole.times) + 2 * 86_400e6)
    old_chosen = chosen.select(chosen.times <= old_days.times.max())
    assert np.isin(old_days.users, old_chosen.users).sum() == old_chosen.impressions
    visits = [own for part in _with_every_visitor(sample) for own in latest_visits(part, Fields(), None)]
    assert sum(len(own.pages) for own in visits) == whole.impressions


def test_the_holdout_keeps_its_share_and_days_outside_the_window_get_none(site):
    own_days(site, [day_of_clicks(day, 300) for day in (0, 40, 44, 48, 52, 56, 60)] + [day_of_clicks(68, 150)])
    sample = site.night(1000, train={"window_days": 30})
    age = (sample.times.max() - sample.times) / 86_400e6
    assert age.max() < 35
    assert (age < 7).mean() > 0.15
    assert sample.size_in_files.impressions == 2250


def test_memory_has_every_page_but_a_robots(site):
    robot = day_of_clicks(1, 60, seed=1).assign(user_id="robot", click=1)
    own_days(site, [DAYS[0], pd.concat([DAYS[1], robot]), DAYS[2]])
    sample, whole = site.night(), site.night(0)
    assert whole.impressions == 1200
    assert_remembers_every_page(sample, whole)
    assert sample.size_in_files.impressions == pytest.approx(1200, abs=25)


def test_many_small_files_of_the_record_are_read_as_one(site):
    for number in range(10):
        site.record(str(number), DAYS[0][number * 200 : (number + 1) * 200])
    packed = ulter.read_log(site.path("clicks"))
    assert len(packed.candidates.pieces) == 1
    site.write("all.parquet", DAYS[0])
    expected = ulter.read_log(site.path("all.parquet"), feature_columns=["f"])
    pd.testing.assert_frame_equal(rows_of(packed).drop(columns="first_stage_position"), rows_of(expected))


@pytest.mark.tools
def test_files_that_have_not_changed_are_not_hashed_again(site, monkeypatch):
    monkeypatch.setattr(versioning, "QUIET_SECONDS", 0)
    site.record("0", DAYS[0])
    versioning.record(site.workspace)
    site.record("1", DAYS[1])
    opened = []
    listening = [True]
    sys.addaudithook(lambda event, arguments: listening and event == "open" and opened.append(str(arguments[0])))
    snapshot = versioning.record(site.workspace)
    listening.clear()
    for name, path in snapshot.paths.items():
        is_read = {str(path), str(site.workspace.root / name)} & set(opened)
        assert bool(is_read) == name.endswith("-1.parquet")


@pytest.mark.tools
def test_forgotten_users_and_expired_days_leave_the_seals(site):
    own_days(site, DAYS[:4])
    workspace = site.workspace
    (workspace.root / "ulter.toml").write_text("sample_rows = 1000\n[retention]\ndays = 3\n")
    suites = {"clicks": [], "log": []}
    user = DAYS[2]["user_id"][0]

    def pages(snapshot):
        periods = ingest(workspace, workspace.settings, snapshot, suites)[0].unsampled.periods
        return [np.concatenate([own.outline[name] for own in periods]) for name in ("user", "time")]

    snapshot, _ = retain(workspace, versioning.record(workspace), suites, lambda expiry: True)
    users, times = pages(snapshot)
    assert times.min() == DAYS[1]["timestamp"].min().value // 1000
    assert hash_text([user]) in users
    forget(workspace, [user], lambda plan: True)
    assert not site.seals()
    assert hash_text([user]) not in pages(versioning.record(workspace))[0]


@pytest.mark.parametrize("seed", range(2))
def test_faked_searches_are_found_among_every_page_and_stay_out_of_memory(site, seed):
    honest = traffic(seed)
    site.write("clicks/all.parquet", with_faked_searches(honest, 0.1, is_the_sellers(honest), seed=seed))
    sample, whole = (site.night(rows, feature_columns=[]) for rows in (8000, 0))
    faked_keys = whole.columns["key"][~whole.sound]
    assert len(faked_keys) > 100
    assert not np.isin(sample["key"], faked_keys).any()
    np.testing.assert_allclose(memory_of(sample)[1].sum(axis=0), memory_of(whole)[1].sum(axis=0), rtol=0.01)


def test_nothing_of_an_honest_log_is_set_aside(samples):
    for sample, _ in samples:
        assert not sample.accounting.set_aside


def test_the_sample_fills_its_room_when_where_leaves_out_most_of_the_record(site):
    for day in range(3):
        rows = day_of_clicks(day, 1600)
        site.record(str(day), rows.assign(market=np.where(rows.index // RESULTS % 8, "fr", "de")))
    assert len(site.night(1000, where={"market": "de"})) > 900
    site.delete_files()
    assert len(site.night(1000, where={"market": "de"})) > 900


@pytest.mark.parametrize("kind", ["click", "conversion", "refund"])
def test_late_feedback_on_a_result_that_was_never_shown_changes_nothing(site, kind):
    for number, rows in enumerate(DAYS[:2]):
        site.record(str(number), rows.assign(conversion=0))
    before = rows_of(site.night())
    stray = feedback_on(DAYS[0][:1], kind, "9D").assign(doc_id="other", order_id="o", user_id="nobody we know")
    site.tell("stray", stray, stray.assign(impression_id=None))
    pd.testing.assert_frame_equal(rows_of(site.night()), before)


def test_a_busy_day_is_sealed_in_parts_and_a_thin_one_with_its_neighbour(site):
    for hour, rows in DAYS[0].groupby(DAYS[0]["timestamp"].dt.hour // 3):
        site.record(str(hour), rows)
    site.record("next day", DAYS[1][:5].assign(odd=1.0))
    sample = site.night(1000)
    assert 4 <= len(site.seals()) <= 8
    assert sample.feature_names == ["f"]
    assert_is_a_sample(sample, site.night(0))
