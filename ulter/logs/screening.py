"""Impressions that no estimate should rest on, bots and wrong clocks, are set aside and counted."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy  # it loads `stats`, which is slow, only when that is used

from ulter.arrays import Array, centred, combine, hash_text, offsets_of
from ulter.budget import CELL_BUDGET
from ulter.logs.faked_clicks import Clicks, faked, faked_among
from ulter.logs.log import ClickLog
from ulter.logs.sums import CLICKED
from ulter.logs.unsampled import Unsampled
from ulter.sources.schema import DAY, SHARED_NAMES

WRONG_CLOCK = "dated far from the rest of the log"
CLICKS_EVERYTHING = "from users who click far more than people do"
BUSY_AND_UNLIKE = "from a very busy user id that clicks unlike the rest"
FAKED = "from fresh ids that click one result far more than people do"

THIN_TRAFFIC = 0.05  # of a usual day's: less than this is not the site's own traffic
MOST_MISDATED = 0.2  # of the log; more than this is a second period, not a fault
DAYS_OF_GRACE_AFTER = 1  # a log may end just after midnight
DAYS_OF_GRACE_BEFORE = 90  # a site may have begun quietly, and old rows decide little

# This many clicks, on this share of the results shown, at this many times the others' click rate.
GREEDY_USERS = ((8, 0.9, 2.0), (20, 0.4, 4.0))
BUSY_SHARE = 0.01  # of the impressions or of the clicks
BUSY_TIMES_MEDIAN = 10
FEWEST_BUSY_IMPRESSIONS = 30
UNLIKE_CHANCE = 1e-3
COMPARED_CELLS = CELL_BUDGET // 10


def screened(log: ClickLog) -> ClickLog:
    """The log less its bots and wrong clocks. A rule that would leave no click is not applied."""
    log = without_shared_ids(log)
    if log.unsampled and log.unsampled.periods:
        log = replace(log, unsampled=_with_robots_found(log.unsampled))
    rules = (
        (WRONG_CLOCK, _misdated),
        (CLICKS_EVERYTHING, _greedy),
        (BUSY_AND_UNLIKE, _busy_and_unlike),
        (FAKED, _faked),
    )
    for reason, rule in rules:
        aside = rule(log) | _found_among_every_page(log, reason)
        if aside.any() and log["clicks"][~aside].any():
            dropped = log.select(aside)
            size = dropped.stands_for
            count = size.rows if log.accounting.unit == "rows" else size.impressions + size.clicks
            # Every site has bots. Many wrong clocks mean a broken logger, or a pause that the rule mistook.
            accounting = log.accounting.setting_aside(reason, count, harmless=reason != WRONG_CLOCK)
            sound = log.sound.copy()
            sound[dropped.chosen] = False
            log = replace(
                log.select(~aside), accounting=accounting, columns=log.columns | {"sound": sound}
            )
    return log


def _with_robots_found(unsampled: Unsampled[ClickLog]) -> Unsampled[ClickLog]:
    """A sample may hold too few of a robot's pages to show it, so the latest periods are screened in full."""
    user, session, clicks = map(unsampled.column, ("user", "session", "clicks"))
    is_greedy = _clicks_too_much(user, clicks, unsampled.column("length"))
    person = np.where(user > 0, user, session)
    is_faked = np.zeros(len(user), bool)
    page, pair = _every_click(unsampled)
    is_honest = ~is_greedy[page]
    if person.any() and is_honest.any():
        place = np.cumsum(~is_greedy) - 1
        honest = Clicks(place[page[is_honest]], pd.factorize(pair[is_honest])[0])
        columns = (unsampled.column("key"), person, unsampled.column("query"))
        key, person, query = (column[~is_greedy] for column in columns)
        is_faked[~is_greedy] = faked_among(key, person, query, honest)
    return replace(unsampled, set_aside={CLICKS_EVERYTHING: is_greedy, FAKED: is_faked})


def _every_click(unsampled: Unsampled[ClickLog]) -> tuple[Array, Array]:
    """Each one's place among the periods' pages, and a hash of its query and result."""
    pages = []
    pairs = []
    first_page = 0
    for period in unsampled.periods:
        outline = period.outline
        row = np.flatnonzero(outline["outcomes"] & CLICKED)
        result = outline["result"][row]
        pages.append(first_page + offsets_of(outline["length"]).searchsorted(row, "right") - 1)
        pairs.append(combine(outline["result_query"][result], outline["result_doc"][result]))
        first_page += outline.size_of("length")
    return np.concatenate(pages), np.concatenate(pairs)


def _found_among_every_page(log: ClickLog, reason: str) -> Array | bool:
    unsampled = log.unsampled
    if unsampled is None or reason not in unsampled.set_aside:
        return False
    return np.isin(log["key"], unsampled.column("key")[unsampled.set_aside[reason]])


def _faked(log: ClickLog) -> Array:
    """A page that a sample keeps without its visitor's other pages would pass for a stranger's."""
    if "is_extra" not in log:
        return faked(log)
    is_faked = np.zeros(log.impressions, bool)
    is_faked[~log["is_extra"]] = faked(log.by_chance_alone)
    return is_faked


def without_shared_ids(log: ClickLog) -> ClickLog:
    """A user id such as `anonymous` is an unknown user."""
    if "user_id" not in log:
        return log
    shared_ids = hash_text(shared_spellings())
    users = np.where(np.isin(log["user_id"], shared_ids), 0, log["user_id"])
    return replace(log, columns=log.columns | {"user_id": users})


def shared_spellings() -> list[str]:
    """The ids that sites write for an unknown user, in each usual case of letters."""
    return [spelling for name in SHARED_NAMES for spelling in (name, name.upper(), name.title())]


def _misdated(log: ClickLog) -> Array:
    """Impressions at either end of the log that only a trickle of traffic joins to the rest."""
    if "time" not in log:
        return np.zeros(log.impressions, bool)
    day = log["time"] // DAY
    traffic = pd.Series(log.weights, dtype=float).groupby(day).sum()
    days = traffic.index.to_numpy()
    counts = traffic.to_numpy()
    # The traffic of the day that the median impression is on.
    usual = float(np.quantile(counts, 0.5, weights=counts, method="inverted_cdf"))
    last = _last_sound_day(days, counts, usual)
    first = -_last_sound_day(-days[::-1], counts[::-1], usual)
    far = (day > last + DAYS_OF_GRACE_AFTER) | (day < first - DAYS_OF_GRACE_BEFORE)
    if "recorded" not in log:
        return far
    # The service's own clock is trusted. A time that its caller gave is not.
    by_our_clock = log["recorded"] > 0
    if "callers_clock" in log:
        by_our_clock &= ~log["callers_clock"]
    return far & ~by_our_clock


def _last_sound_day(days: Array, counts: Array, usual: float) -> int:
    """The day after which traffic never again averages THIN_TRAFFIC of `usual`, however far one looks."""
    so_far = np.cumsum(counts)
    surplus = so_far - THIN_TRAFFIC * usual * (days - days[0])
    leaves_enough = so_far >= (1 - MOST_MISDATED) * so_far[-1]
    return int(days[leaves_enough][np.argmax(surplus[leaves_enough])])


def _greedy(log: ClickLog) -> Array:
    return _clicks_too_much(log.users, log["clicks"], log["length"])


def _clicks_too_much(users: Array, own_clicks: Array, length: Array) -> Array:
    """For each impression, whether its user does. An impression with no user id is a user of its own."""
    clicks = own_clicks
    shown = length
    if users.any():
        user, _ = pd.factorize(users)
        clicks = np.where(users > 0, np.bincount(user, clicks)[user], clicks)
        shown = np.where(users > 0, np.bincount(user, shown)[user], shown)
    greedy = np.zeros(len(users), bool)
    for fewest_clicks, share, times in GREEDY_USERS:
        suspect = greedy | ((clicks >= fewest_clicks) & (clicks >= share * shown))
        if suspect.any() and not suspect.all():
            usual_rate = own_clicks[~suspect].sum() / length[~suspect].sum()
            greedy |= suspect & (clicks >= times * usual_rate * shown)
    return greedy


def busy_users(log: ClickLog) -> Array:
    """The ids with so much of this log's traffic that one of them could sway a result."""
    if "user_id" not in log:
        return np.zeros(0, np.uint64)
    user, ids = pd.factorize(log["user_id"])
    impressions = np.bincount(user)
    clicks = np.bincount(user, log["clicks"])
    unknown_users = np.ones(impressions[ids == 0].sum())
    median = np.median(np.concatenate([impressions[ids > 0], unknown_users]))
    large = (impressions > BUSY_SHARE * log.impressions) | (clicks > BUSY_SHARE * log.clicks)
    return ids[large & (ids > 0) & is_busy(impressions, median)]


def is_busy(impressions: Array, median: float) -> Array:
    """Which users have far more impressions than the median one."""
    return impressions >= max(BUSY_TIMES_MEDIAN * median, FEWEST_BUSY_IMPRESSIONS)


def _busy_and_unlike(log: ClickLog) -> Array:
    """A busy id is a crowd behind one name, or a keen person, only if it clicks as the others do."""
    busy = busy_users(log)
    if not len(busy):
        return np.zeros(log.impressions, bool)
    others = _habits(log.select(~np.isin(log["user_id"], busy)))
    unlike = []
    for user in busy:
        habits = _habits(log.select(log["user_id"] == user))
        if _differ(habits, others):
            unlike.append(user)
    return np.isin(log["user_id"], unlike)


def _habits(log: ClickLog) -> Array:
    """(impressions, 2 + features): the clicks, and how far they lean toward low positions and each feature."""
    rows = log.sample(COMPARED_CELLS // max(len(log.feature_names), 20)).rows()
    impression = rows.impression
    traits = pd.DataFrame(np.column_stack([rows.position, log.features_of(rows.candidate)]))
    ranks = traits.groupby(impression).rank(pct=True, na_option="bottom").to_numpy()
    leanings = [np.bincount(impression, rows.click * centred(rank, impression)) for rank in ranks.T]
    return np.column_stack([np.bincount(impression, rows.click), *leanings])


def _differ(habits: Array, others: Array) -> bool:
    """Is any habit's mean beyond chance from the others'? A two-sample z-test, with Bonferroni's correction."""
    if len(others) < FEWEST_BUSY_IMPRESSIONS:
        return False
    others_variance = others.var(axis=0)
    # A robot may never vary, so its variance is taken to be at least the others'.
    own_variance = np.maximum(habits.var(axis=0), others_variance)
    standard_error = np.sqrt(own_variance / len(habits) + others_variance / len(others) + 1e-12)
    gap = np.abs(habits.mean(axis=0) - others.mean(axis=0))
    limit = scipy.stats.norm.isf(UNLIKE_CHANCE / 2 / habits.shape[1])
    return bool((gap / standard_error).max() > limit)
