"""ClickLog: the checked log in columns.

An impression is one showing of a page. A page is a list in one order, and is stored once however often
it was shown. A list is a set of candidates shown together, and an item is one candidate within one
list. Training and the gate work on sums by item: see `Tally`. The fields, and the columns "page", "list"
and "start", are storage, which only this folder may touch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd

from ulter.arrays import (
    Array,
    Salt,
    Scratch,
    blocks,
    combine,
    first_of,
    lowest_share,
    offsets_of,
    ranges,
    runs_of,
    uniform,
)
from ulter.errors import DataError, SettingsError
from ulter.logs import kernels, sums
from ulter.logs.candidates import Candidates
from ulter.logs.outcome_times import OutcomeTimes
from ulter.logs.sums import CLICKED, CONVERTED, UNSEEN, Pages, Sales
from ulter.logs.tallying import tally_of
from ulter.logs.unsampled import Size, Unsampled
from ulter.sources.accounting import Accounting
from ulter.sources.schema import DAY, Intervention, normalise
from ulter.tally import Tally

PAGES_AT_A_TIME = 50_000
DEPTH_SAMPLE_ROWS = 2_000_000
# As a share of all clicks. So few at one place are a robot's, and do not show that people see it.
STRAY_CLICKS = 0.0002
# The share of lists that `usual_depth` covers. A few longer ones do not describe the page.
USUAL_LISTS = 0.99


class Rows(NamedTuple):
    """The rows of some whole impressions, each impression from the top down."""

    impression: Array  # a place in `log.times`, `log.weights` and the like
    item: Array  # a place in `log.items`
    candidate: Array
    position: Array
    logged_rank: Array  # the ranker's own position; 0 where a shuffle did not record it
    click: Array
    conversion: Array
    unseen: Array  # 1 for a result that never came onto the screen

    def where(self, keep: Array) -> "Rows":
        return Rows(*(column[keep] for column in self))


class Items(NamedTuple):
    """The items that a selection of impressions shows, list by list."""

    candidate: Array
    offsets: Array  # (lists + 1,)
    list_key: Array  # a hash of each list


class NumberedLists(TypedDict):
    """The fields of a ClickLog that say which lists it has."""

    pages: Pages
    columns: dict[str, Array]
    list_offsets: Array
    list_keys: Array
    item_candidate: Array


def number_lists(
    pages: Pages, columns: dict[str, Array], keys: Array, candidates: int, explores: bool
) -> NumberedLists:
    """Give each page the list of its key, and turn the rows' candidates into items."""
    rows, start, length = pages
    list_of, distinct = kernels.encode_hashes(keys)
    # Without an explore slot, any one page shows the whole of its list.
    samples = np.argsort(list_of) if explores else first_of(list_of, len(distinct))
    item_candidate = np.empty(int(length[samples].sum()), np.int32)
    offsets = kernels.collect_items(
        rows, start[samples], length[samples], list_of[samples], candidates, item_candidate
    )
    kernels.number_items(rows, start, length, list_of, offsets, item_candidate)
    return NumberedLists(
        pages=pages,
        columns=columns | {"list": list_of[columns["page"]]},
        list_offsets=offsets,
        list_keys=distinct,
        item_candidate=item_candidate[: offsets[-1]],
    )


@dataclass(frozen=True, repr=False, eq=False)
class ClickLog:
    """A selection of impressions. Splits share the pages, the lists and the features."""

    columns: dict[str, Array]  # one value for each impression that was read
    chosen: Array  # which of those this log holds
    pages: Pages
    outcomes: Array  # a byte for each row that was read; an impression's begin at its `start`
    outcome_times: OutcomeTimes | None  # None unless some outcome has a time of its own
    list_offsets: Array
    list_keys: Array
    item_candidate: Array
    candidates: Candidates
    positions: Array  # every position that occurs
    labels: dict[str, list[str]]  # the names behind each segment column's codes
    has_conversions: bool  # whether any file records them
    sales: Sales | None  # None unless some conversion has a value
    # For "conversion" and "value": a file that does not record it, if there is one.
    lacking: dict[str, str]
    has_unseen: bool  # whether in_view is 0 anywhere
    cut_short: bool  # whether some pages end before their shuffle does, as the rest never loaded
    feature_coverage: float
    accounting: Accounting
    name: str  # of its files, for messages
    scratch: Scratch
    earlier_ranks: Array | None = None  # by candidate; see `features.first_stage`
    # None unless this is a night's sample of a longer log.
    unsampled: "Unsampled[ClickLog] | None" = None
    # See `derived_column`. Every selection from one log shares this dict.
    derived: dict[str, Array] = field(default_factory=dict)
    # Figures of all that was read, each worked out once. Every selection shares this dict too.
    figures: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self["length"].sum())

    def __repr__(self) -> str:
        return (
            f"ClickLog({self.impressions:,} impressions, {len(self):,} rows, {self.clicks:,} clicks, "
            f"{len(self.feature_names)} features)"
        )

    def __getitem__(self, name: str) -> Array:
        """A column of the impressions, such as "time" or "length". Do not write to it."""
        return self.columns[name][self._selector]

    @cached_property
    def _selector(self) -> Array | slice:
        """`chosen`, as a slice if they are neighbours, such as the latest days. A slice needs no copy."""
        chosen = self.chosen
        if len(chosen) and (np.diff(chosen) == 1).all():
            return slice(chosen[0], chosen[-1] + 1)
        return chosen

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    @property
    def impressions(self) -> int:
        return len(self.chosen)

    @cached_property
    def clicks(self) -> int:
        return int(self["clicks"].sum())

    @property
    def has_conversion(self) -> Array:
        """For each impression."""
        return sums.count_clicks(self.outcomes, self["start"], self["length"], CONVERTED) > 0

    @property
    def times(self) -> Array | None:
        """Each impression's microseconds since 1970, in UTC; None in an undated log."""
        return self["time"] if "time" in self else None

    @property
    def users(self) -> Array:
        """A hash of each impression's user; 0 where that is unknown."""
        return self._column_or_zeros("user_id", np.uint64)

    @property
    def queries(self) -> Array:
        """A hash of each impression's query; 0 where that is unknown."""
        return self._column_or_zeros("query_id", np.uint64)

    @property
    def folded_queries(self) -> Array:
        """The same, with one hash for queries that differ only in case or spacing. Memory goes by these."""
        return self._column_or_zeros("folded_query", np.uint64)

    @property
    def sessions(self) -> Array:
        """A hash of each impression's session; 0 where that is unknown."""
        return self._column_or_zeros("session_id", np.uint64)

    @property
    def arms(self) -> Array:
        """Each impression's `Arm`: whether the service put it in the control group."""
        return self._column_or_zeros("arm", np.int8)

    def _column_or_zeros(self, name: str, dtype: type[np.integer]) -> Array:
        return self[name] if name in self else np.zeros(self.impressions, dtype)

    @property
    def usual_depth(self) -> int:
        """How many results a full page has for the ranker to order."""
        return int(np.quantile(self["length"], USUAL_LISTS, method="higher"))

    @cached_property
    def depth_in_sight(self) -> int | None:
        """How many results people are seen to click among, if pages go on below those; else None.

        A log may record results that were never on the screen, and their lack of clicks says nothing about them.
        """
        sample = self.sample(DEPTH_SAMPLE_ROWS)
        rows = sample.rows()
        first_row = offsets_of(sample["length"])[rows.impression]
        place = np.arange(len(rows.click)) - first_row
        clicks = np.bincount(place, rows.click)
        clicked = np.flatnonzero(clicks > STRAY_CLICKS * clicks.sum())
        if not len(clicked) or clicked[-1] + 1 >= self.usual_depth:
            return None
        return int(clicked[-1]) + 1

    @property
    def is_sampled(self) -> bool:
        """Whether the log has a `sample_weight`."""
        return "sample_weight" in self

    @property
    def weights(self) -> Array:
        """How many impressions each one stands for: its `sample_weight`, or 1."""
        return self["sample_weight"] if self.is_sampled else np.ones(self.impressions, np.float32)

    @property
    def times_sampled_from(self) -> Array:
        """How many impressions of the files each one stands for: 1, unless this is a night's sample."""
        return 1 / self["chance"].astype(float) if "chance" in self else np.ones(self.impressions)

    @property
    def stands_for(self) -> Size:
        """The size of these impressions in the files. For a night's sample it is an estimate."""
        times = self.times_sampled_from
        totals = (times @ self["length"], times.sum(), times @ self["clicks"])
        return Size(*(round(float(total)) for total in totals))

    @property
    def size_in_files(self) -> Size:
        """Of all the sound impressions. Of a night's sample, only what screening has set aside is estimated."""
        if self.unsampled is None:
            return self.whole.stands_for
        set_aside = self.whole_with_set_aside.select(~self.sound).stands_for
        return Size(*np.subtract(self.unsampled.size, set_aside).tolist())

    @property
    def whole_with_set_aside(self) -> "ClickLog":
        return replace(self, chosen=np.arange(len(self.columns["key"]), dtype=np.int32))

    @property
    def by_chance_alone(self) -> "ClickLog":
        """Those of a night's sample that it would have kept whatever happened on them, with the files' own weights.

        They are all the pages of some visitors, so they can be read as a small site's log.
        """
        if "chance" not in self:
            return self
        own_weight = self.columns["sample_weight"] * self.columns["chance"]
        ordinary = self.select(~self["is_extra"])
        return replace(ordinary, columns=self.columns | {"sample_weight": own_weight})

    @property
    def versions(self) -> Array:
        """Which registered version ordered each impression: 0 for none, and -1 for one whose number is unknown."""
        return self._column_or_zeros("model_version", np.int32)

    def with_versions(self, versions: Array) -> "ClickLog":
        """The same log, with these as its `versions`."""
        column = np.zeros(len(self.columns["key"]), np.int32)
        column[self.chosen] = versions
        return replace(self, columns=self.columns | {"model_version": column})

    @property
    def lists(self) -> Array:
        """Each impression's list, as a place in `items.offsets` and in a Feedback's arrays by list."""
        is_shown = self._used("list", len(self.list_keys))
        place = np.cumsum(is_shown, dtype=np.int32) - 1
        return place.take(self["list"])

    def features_of(self, candidates: Array) -> Array:
        """(candidates, feature_names) in float32. NaN is a missing value, and a category is a code."""
        return self.candidates.features[candidates]

    def frame_of(self, candidates: Array) -> pd.DataFrame:
        """The same as a model's `predict` takes them: categories as text, with query_id and doc_id."""
        return self.candidates.frame(candidates)

    @property
    def feature_names(self) -> list[str]:
        return self.candidates.names

    @property
    def randomised(self) -> Array:
        """Which impressions were swapped or shuffled."""
        kind = self["intervention"]
        return (kind == Intervention.SWAP) | (kind == Intervention.SHUFFLE)

    @cached_property
    def explores(self) -> bool:
        """Whether anything that was read has an explore slot."""
        return bool((self.columns["intervention"] == Intervention.EXPLORE).any())

    @property
    def features_by_file(self) -> list[set[str]]:
        """The normalised names of the click files' own features, in the files' order."""
        return [set(map(normalise, piece.facts["features"])) for piece in self.candidates.pieces]

    @property
    def usual_segments(self) -> list[str]:
        """The device, and the fields that the service was told about each page.

        Another column of a team's own table may follow from the clicks, and so is a segment only if they name it.
        """
        names = {"device"}
        for piece in self.candidates.pieces:
            if piece.facts["recorded"]:
                names.update(piece.facts["labels"])
        return sorted(names.intersection(self.labels) - {"ranker"})

    @property
    def recorded_features(self) -> set[str]:
        """The normalised names of those that `ulter serve` has been sent."""
        pieces = [piece for piece in self.candidates.pieces if piece.facts["recorded"]]
        return {normalise(name) for piece in pieces for name in piece.facts["features"]}

    @property
    def own_features(self) -> set[str]:
        """The normalised names of those in the team's own files and feature tables."""
        pieces = [piece for piece in self.candidates.pieces if not piece.facts["recorded"]]
        pieces += [piece for table in self.candidates.tables for piece in table.pieces]
        return {normalise(name) for piece in pieces for name in piece.facts["features"]}

    @property
    def features_are_fixed(self) -> bool:
        """Whether a result has the same features whenever its query shows it."""
        changing = any(
            table.dated or table.scope == "impression_id" for table in self.candidates.tables
        )
        return not changing and not any(self.features_by_file)

    @property
    def moments(self) -> Array:
        """The order in which impressions count as earlier and later: time, or else a hash of the id."""
        return self["time"] if "time" in self else uniform(self["key"])

    @property
    def period(self) -> str:
        """The log's first and last time, in words."""
        if "time" not in self or not self.impressions:
            return "undated"
        first = datetime.fromtimestamp(self["time"].min() / 1e6, UTC)
        last = datetime.fromtimestamp(self["time"].max() / 1e6, UTC)
        return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"

    def segment(self, name: str | None) -> tuple[Array, list[str]]:
        """A code for each impression, and the names; "" is a missing value."""
        if name is None:
            return np.zeros(self.impressions, np.int32), [""]
        if normalise(name) not in self.labels:
            raise DataError(
                f"The log has no layout column {name!r}. It has: {', '.join(self.labels) or 'none'}. "
                "Name other columns under `segments`."
            )
        return self[f"segment:{normalise(name)}"], self.labels[normalise(name)]

    def select(self, keep: Array) -> "ClickLog":
        """The impressions that a mask or an array of places picks."""
        return replace(self, chosen=self.chosen[keep])

    def joined(self, other: "ClickLog") -> "ClickLog":
        """The impressions of two selections from one log."""
        member = np.zeros(len(self.columns["key"]), bool)
        member[self.chosen] = True
        member[other.chosen] = True
        return replace(self, chosen=np.flatnonzero(member).astype(np.int32))

    @property
    def whole(self) -> "ClickLog":
        """Every sound impression that was read with these."""
        return replace(self, chosen=np.flatnonzero(self.sound).astype(np.int32))

    def derived_column(self, name: str, compute: Callable[["ClickLog"], Array]) -> Array:
        """A value for each impression, which `compute` works out for the `whole` log the first time it is wanted."""
        if name not in self.derived:
            whole = self.whole
            values = compute(whole)
            column = np.zeros(len(self.columns["key"]), values.dtype)
            column[whole.chosen] = values
            self.derived[name] = column
        return self.derived[name][self._selector]

    def rest(self) -> "ClickLog":
        """The sound impressions that were read with these, and are not among them."""
        member = self.sound.copy()
        member[self.chosen] = False
        return replace(self, chosen=np.flatnonzero(member).astype(np.int32))

    def with_set_aside(self) -> "ClickLog":
        """With the impressions of its period that screening set aside, such as a robot's. It must be dated."""
        set_aside = ~self.sound
        if not set_aside.any() or not self.impressions:
            return self
        if self.impressions < np.count_nonzero(self.sound):
            time = self.columns["time"]
            set_aside &= (time >= self["time"].min()) & (time <= self["time"].max())
        return self.joined(replace(self, chosen=np.flatnonzero(set_aside)))

    def same_impressions_as(self, other: "ClickLog") -> "ClickLog":
        """`other` is a selection from what was read with this log."""
        return replace(self, chosen=other.chosen)

    @property
    def sound(self) -> Array:
        """For every impression that was read, whether screening kept it."""
        if "sound" in self.columns:
            return self.columns["sound"]
        return np.ones(len(self.columns["key"]), bool)

    def before(self, moment: float) -> "ClickLog":
        """What was known just before this one of the `moments`: the earlier pages, without their later outcomes."""
        earlier = self.select(self.moments < moment)
        if self.unsampled:
            earlier = replace(earlier, unsampled=replace(self.unsampled, known_until=moment))
        timed = self.outcome_times
        if timed is None or timed.time.max() < moment:
            return earlier
        outcomes = self.scratch.empty(self.outcomes.shape, np.uint8)
        outcomes[:] = self.outcomes
        is_later = timed.time >= moment
        np.bitwise_and.at(outcomes, timed.row[is_later], ~timed.bit[is_later])
        clicks = sums.count_clicks(outcomes, self.columns["start"], self.columns["length"])
        return replace(earlier, outcomes=outcomes, columns=self.columns | {"clicks": clicks})

    def by_logged_order(
        self, step_starts: Array | None = None, *, apart: bool = False
    ) -> "ClickLog":
        """A log of its own, in which impressions share a list only if the ranker ordered them alike.

        A ranker that orders the same results differently may know something about each impression.
        Pooling such impressions would credit its knowledge to whatever it is compared with.

        With `step_starts`, which are rising `moments`, no list spans two steps, and the column "step" says which.
        With `apart`, each impression is a list of its own, as a personal order needs, and there is a column "apart".
        """
        columns = {name: self[name] for name in self.columns}
        if step_starts is not None:
            columns["step"] = np.searchsorted(step_starts, self.moments, "right") - 1
        if apart:
            used = columns["page"]
            columns["page"] = np.arange(self.impressions, dtype=np.int32)
            columns["apart"] = np.ones(self.impressions, bool)
        elif step_starts is None:
            used = self._shown_pages()
            number = np.zeros(len(self.pages.start), np.int32)
            number[used] = np.arange(len(used))
            columns["page"] = number[columns["page"]]
        else:
            page_and_step = columns["page"].astype(np.int64) * len(step_starts) + columns["step"]
            distinct, page = np.unique(page_and_step, return_inverse=True)
            used = distinct // len(step_starts)
            columns["page"] = page.astype(np.int32)
        length = self.pages.length[used]
        rows = self.scratch.empty((int(length.sum()),), self.pages.rows.dtype)
        pages = Pages(rows, offsets_of(length)[:-1], length)
        order = kernels.copy_by_order(
            self.pages.rows,
            self.pages.start[used],
            length,
            self.item_candidate,
            self.explores,
            pages.rows,
        )
        results = self.list_keys[columns["list"]]
        queries = columns.get("query_id", results)
        columns["topic"] = queries if queries.all() else np.where(queries > 0, queries, results)
        first = first_of(columns["page"], len(used))
        keys = combine(results[first], order)
        if apart:
            keys = combine(keys, columns["key"])
        elif step_starts is not None:
            keys = combine(keys, columns["step"][first])
        lists = number_lists(pages, columns, keys, len(self.candidates), self.explores)
        derived = {name: column[self._selector] for name, column in self.derived.items()}
        chosen = np.arange(self.impressions, dtype=np.int32)
        return replace(self, chosen=chosen, derived=derived, **lists)

    def sample(self, rows: int, *, by: str = "key") -> "ClickLog":
        """About `rows` rows: the same whole impressions, lists or queries, however the log was stored."""
        size = len(self)
        if size <= rows:
            return self
        keys = self["key"] if by == "key" else self.list_keys[self["list"]]
        if by == "query":
            keys = np.where(self.queries > 0, self.queries, keys)
        return self.select(lowest_share(combine(keys, Salt.SAMPLE), rows / size))

    def split(
        self, holdout: float = 0.2, *, max_days: float | None = None
    ) -> tuple["ClickLog", "ClickLog"]:
        """The past and the latest `holdout` share of impressions, which spans at most `max_days`."""
        if not 0 < holdout < 1:
            raise SettingsError(f"holdout must be between 0 and 1, not {holdout}.")
        moments = self.moments
        if "time" in self:
            earlier_count = round(len(moments) * (1 - holdout))
            edge = min(earlier_count, len(moments) - 1)
            cut = np.partition(moments, edge)[edge]
            if max_days is not None:
                cut = max(cut, moments.max() - int(max_days * DAY) + 1)
            recent = moments >= cut if cut > moments.min() else moments > cut
        else:
            recent = moments >= 1 - holdout
        if recent.all() or not recent.any():
            raise DataError(
                f"{self.name}: {self.impressions:,} impressions cannot be split into an earlier and a "
                "later part. Add more, or remove the timestamp column if they all share one time."
            )
        return self.select(~recent), self.select(recent)

    def latest(self, days: float | None) -> "ClickLog":
        """The impressions of the last so many days; all of them for None."""
        if days is None:
            return self
        return self.select(self._ages() <= days)

    def recency(self, half_life_days: float | None) -> Array:
        """A weight for each impression: 1 for the newest, halving with each half-life of age."""
        if half_life_days is None:
            return np.ones(self.impressions, np.float32)
        # The limit keeps the oldest weights above 0.
        half_lives = np.minimum(self._ages() / half_life_days, 30)
        return (0.5**half_lives).astype(np.float32)

    def _ages(self) -> Array:
        """How many days older each impression is than the newest."""
        if "time" not in self:
            raise SettingsError(
                "window_days and half_life_days need a timestamp column in the log."
            )
        return (self["time"].max() - self["time"]) / DAY

    def rows(self, impressions: slice = slice(None)) -> Rows:
        """The rows of these impressions; of all by default, so take a `sample` of a large log first."""
        chosen = self.chosen[impressions]
        length = self.columns["length"][chosen]
        page_start = self.pages.start[self.columns["page"][chosen]]
        rows = self.pages.rows.take(ranges(page_start, length))
        outcomes = self.outcomes[ranges(self.columns["start"][chosen], length)]
        first, end, step = impressions.indices(self.impressions)

        def flags(bit: int) -> Array:
            return (outcomes & bit > 0).view(np.int8)

        return Rows(
            impression=np.repeat(np.arange(first, end, step), length),
            item=self.item_places[rows["item"]],
            candidate=self.item_candidate[rows["item"]],
            position=np.ascontiguousarray(rows["position"]),
            logged_rank=np.ascontiguousarray(rows["logged_rank"]),
            click=flags(CLICKED),
            conversion=flags(CONVERTED),
            unseen=flags(UNSEEN),
        )

    def row_blocks(self) -> Iterator[Rows]:
        """Every row, a bounded number at a time."""
        return (self.rows(run) for run in runs_of(self["length"]))

    def tally(self, layout: Array, weight: Array, attention: Array | None = None) -> Tally:
        """`layout` and `weight` have an entry for each impression, and `attention` one for each of `rows()`."""
        return tally_of(self, layout, weight, attention)

    @property
    def deepest_moved(self) -> int:
        """The last position, in all that was read, whose result a swap or a shuffle ever changed."""
        if "deepest_moved" not in self.figures:
            self.figures["deepest_moved"] = self._find_deepest_moved()
        return self.figures["deepest_moved"]

    def _find_deepest_moved(self) -> int:
        whole = self.whole
        deepest = 1
        pages = np.unique(whole["page"][whole.randomised])
        for part in blocks(len(pages), PAGES_AT_A_TIME):
            rows = self.pages.rows_of(pages[part])
            moved = rows["position"][rows["position"] != rows["logged_rank"]]
            deepest = max(deepest, int(moved.max(initial=1)))
        return deepest

    @property
    def order_is_logged(self) -> Array:
        """Which impressions record the ranker's own order."""
        top_rank = self.pages.rows["logged_rank"][self.pages.start]
        return (top_rank > 0)[self["page"]]

    def _used(self, column: str, size: int) -> Array:
        """For each of `size` pages or lists, whether one of these impressions shows it."""
        used = np.zeros(size, bool)
        used[self[column]] = True
        return used

    def _shown_pages(self) -> Array:
        return np.flatnonzero(self._used("page", len(self.pages.start)))

    @cached_property
    def _shown_items(self) -> Array:
        """For each stored item, whether one of these impressions shows it."""
        shown = np.zeros(len(self.item_candidate), bool)
        sums.mark_items(self.pages, self._shown_pages(), shown)
        return shown

    @cached_property
    def item_places(self) -> Array:
        """From a stored row's `item` to its place in `items`."""
        return np.cumsum(self._shown_items, dtype=np.int32) - 1

    @cached_property
    def items(self) -> Items:
        ends = self.item_places[self.list_offsets[1:] - 1] + 1
        lists = np.flatnonzero(np.diff(ends, prepend=0))
        return Items(
            self.item_candidate[self._shown_items],
            np.concatenate([[0], ends[lists]]),
            self.list_keys[lists],
        )

    def items_of(self, part: "ClickLog") -> Array:
        """The place among these items of each item of `part`, a selection from this log."""
        return self.item_places[part._shown_items]
