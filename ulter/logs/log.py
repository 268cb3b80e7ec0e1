"""ClickLog: the checked log in columns.

An impression is one showing of a page. A page is a list in one order, and is stored once however often
it was shown. A list is a set of candidates shown together, and an item is one candidate within one
list. Training and the gate work on sums by item.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, Scratch, combine, first_of, offsets_of, ranges, runs_of, uniform
from ulter.errors import DataError, SettingsError
from ulter.logs import kernels, sums
from ulter.logs.candidates import Candidates
from ulter.logs.sums import CLICKED, CONVERTED, Pages, Visits
from ulter.sources.accounting import Accounting
from ulter.sources.schema import DAY, Intervention, normalise


class Rows(NamedTuple):
    """The rows of some whole impressions, each impression from the top down."""

    impression: Array  # an index into the log's impression columns
    item: Array
    position: Array
    logged_rank: Array  # the ranker's own position; 0 where a shuffle did not record it
    click: Array
    conversion: Array

    def where(self, keep: Array) -> "Rows":
        return Rows(*(column[keep] for column in self))


class LogRows(NamedTuple):
    """The rows of some whole impressions, each impression from the top down."""

    impression: Array  # a place in `log.times`, `log.weights` and the like
    item: Array  # a place in `log.items`
    candidate: Array
    position: Array
    logged_rank: Array  # the ranker's own position; 0 where a shuffle did not record it
    click: Array
    conversion: Array

    def where(self, keep: Array) -> "LogRows":
        return LogRows(*(column[keep] for column in self))


class Items(NamedTuple):
    """The items that a selection of impressions shows, list by list."""

    slot: Array  # from a row's `item` to its place here
    candidate: Array
    offsets: Array
    lists: Array  # each list's code in the log


def _is_crowd(user: Array) -> Array:
    """Which impressions carry an id with far too much traffic to be one person.

    Screening has kept it only because it clicks as the rest do, and the gate judges without it as well.
    """
    code = pd.factorize(user)[0]
    traffic = np.bincount(code)
    return ((traffic > 0.1 * len(code)) & ((traffic > 10 * np.median(traffic)) | (len(traffic) == 1)))[code]


def number_lists(
    pages: Pages, columns: dict[str, Array], keys: Array, candidates: int, explores: bool
) -> dict[str, Any]:
    """Give each page the list of its key, and turn the rows' candidates into items."""
    rows, start, length = pages
    list_of, distinct = kernels.encode_hashes(keys)
    # Without an explore slot, any one page shows the whole of its list.
    samples = np.argsort(list_of) if explores else first_of(list_of, len(distinct))
    item_candidate = np.empty(int(length[samples].sum()), np.int32)
    offsets = kernels.collect_items(rows, start[samples], length[samples], list_of[samples], candidates, item_candidate)
    kernels.number_items(rows, start, length, list_of, offsets, item_candidate)
    return {
        "pages": pages,
        "columns": columns | {"list": list_of[columns["page"]]},
        "list_offsets": offsets,
        "list_keys": distinct,
        "item_candidate": item_candidate[: offsets[-1]],
    }


@dataclass(frozen=True, repr=False, eq=False)
class ClickLog:
    """A selection of impressions. Splits share the pages, the lists and the features."""

    columns: dict[str, Array]  # one value for each impression that was read
    chosen: Array  # which of those this log holds
    pages: Pages
    outcomes: Array  # a byte for each row that was read; an impression's begin at its `start`
    list_offsets: Array
    list_keys: Array
    item_candidate: Array
    candidates: Candidates
    positions: Array  # every position that occurs
    labels: dict[str, list[str]]  # the names behind each segment column's codes
    has_conversions: bool
    feature_coverage: float
    accounting: Accounting
    name: str  # of its files, for messages
    scratch: Scratch
    earlier_ranks: Array | None = None  # by candidate; see `features.first_stage`

    def __len__(self) -> int:
        return int(self["length"].sum())

    def __repr__(self) -> str:
        return (
            f"ClickLog({self.impressions:,} impressions, {len(self):,} rows, {self.clicks:,} clicks, "
            f"{len(self.feature_names)} features)"
        )

    def __getitem__(self, name: str) -> Array:
        column = self.columns[name]
        return column if self._is_whole else column[self.chosen]

    @cached_property
    def _is_whole(self) -> bool:
        return len(self.chosen) == len(self.columns["key"]) and bool((self.chosen[1:] > self.chosen[:-1]).all())

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    @property
    def impressions(self) -> int:
        return len(self.chosen)

    @cached_property
    def clicks(self) -> int:
        return int(self["clicks"].sum())

    @property
    def times(self) -> Array | None:
        """Each impression's microseconds since 1970, in UTC; None in an undated log."""
        return self["time"] if "time" in self else None

    @property
    def users(self) -> Array:
        """A hash of each impression's user; 0 where that is unknown."""
        return self["user_id"] if "user_id" in self else np.zeros(self.impressions, np.uint32)

    @property
    def queries(self) -> Array:
        """A hash of each impression's query; 0 where that is unknown."""
        return self["query_id"] if "query_id" in self else np.zeros(self.impressions, np.uint64)

    @property
    def weights(self) -> Array:
        """How many impressions each one stands for: its `sample_weight`, or 1."""
        return self["sample_weight"] if "sample_weight" in self else np.ones(self.impressions, np.float32)

    @property
    def versions(self) -> Array:
        """Which registered version ordered each impression: 0 for none, and -1 for one whose number is unknown."""
        return self["model_version"] if "model_version" in self else np.zeros(self.impressions, np.int32)

    def with_versions(self, versions: Array) -> "ClickLog":
        column = np.zeros(len(self.columns["key"]), np.int32)
        column[self.chosen] = versions
        return replace(self, columns=self.columns | {"model_version": column})

    @property
    def lists(self) -> Array:
        """Each impression's list, as a place in `items.offsets` and in a Feedback's arrays by list."""
        place = np.zeros(len(self.list_keys), np.int32)
        place[self.items.lists] = np.arange(len(self.items.lists))
        return place[self["list"]]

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

    @property
    def explores(self) -> bool:
        """Whether anything that was read has an explore slot."""
        return bool((self.columns["intervention"] == Intervention.EXPLORE).any())

    @property
    def people(self) -> Array:
        """For every impression that was read, a key for its user; its own key where that is unknown."""
        if "user_id" not in self:
            return self.columns["key"]
        user = self.columns["user_id"]
        return np.where((user > 0) & ~_is_crowd(user), user, self.columns["key"])

    @property
    def features_are_fixed(self) -> bool:
        """Whether a result has the same features whenever its query shows it."""
        changing = any(table.dated or table.scope == "impression_id" for table in self.candidates.tables)
        return not changing and not any(piece.facts["features"] for piece in self.candidates.pieces)

    @property
    def moments(self) -> Array:
        """The order in which impressions count as earlier and later: time, or else a hash of the id."""
        return self["time"] if "time" in self else uniform(self["key"])

    @property
    def period(self) -> str:
        if "time" not in self or not self.impressions:
            return "undated"
        first, last = (datetime.fromtimestamp(at / 1e6, UTC) for at in (self["time"].min(), self["time"].max()))
        return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"

    def segment(self, name: str | None) -> tuple[Array, list[str]]:
        """A code for every impression that was read, and the names; "" is a missing value."""
        if name is None:
            return np.zeros(len(self.columns["key"]), np.int32), [""]
        if normalise(name) not in self.labels:
            raise DataError(
                f"The log has no layout column {name!r}. It has: {', '.join(self.labels) or 'none'}. "
                "Name other columns under `segments`."
            )
        return self.columns[f"segment:{normalise(name)}"], self.labels[normalise(name)]

    def select(self, keep: Array) -> "ClickLog":
        return replace(self, chosen=self.chosen[keep])

    def joined(self, other: "ClickLog") -> "ClickLog":
        """The impressions of two selections from one log."""
        member = np.zeros(len(self.columns["key"]), bool)
        member[self.chosen] = member[other.chosen] = True
        return replace(self, chosen=np.flatnonzero(member).astype(np.int32))

    def rest(self) -> "ClickLog":
        """The sound impressions that were read with these, and are not among them."""
        member = self.sound.copy()
        member[self.chosen] = False
        return replace(self, chosen=np.flatnonzero(member).astype(np.int32))

    @property
    def sound(self) -> Array:
        """For every impression that was read, whether screening kept it."""
        return self.columns.get("sound", np.ones(len(self.columns["key"]), bool))

    def by_logged_order(self) -> "ClickLog":
        """A log of its own, in which impressions share a list only if the ranker ordered them alike.

        A ranker that orders the same results differently may know something about each impression.
        Pooling such impressions would credit its knowledge to whatever it is compared with.
        """
        columns, used = {name: self[name] for name in self.columns}, self._used_pages()
        length = self.pages.length[used]
        pages = Pages(self.scratch.empty((int(length.sum()),), self.pages.rows.dtype), offsets_of(length)[:-1], length)
        order = kernels.copy_by_order(
            self.pages.rows, self.pages.start[used], length, self.item_candidate, self.explores, pages.rows
        )
        results = self.list_keys[columns["list"]]
        columns["topic"] = np.where(self["query_id"] > 0, self["query_id"], results) if "query_id" in self else results
        number = np.zeros(len(self.pages.start), np.int32)
        number[used] = np.arange(len(used))
        columns["page"] = number[columns["page"]]
        keys = combine(results[first_of(columns["page"], len(used))], order)
        lists = number_lists(pages, columns, keys, len(self.candidates), self.explores)
        return replace(self, chosen=np.arange(self.impressions, dtype=np.int32), **lists)

    def sample(self, rows: int, *, by: str = "key") -> "ClickLog":
        """About `rows` rows: the same whole impressions, or lists, however the log was stored."""
        if (size := len(self)) <= rows:
            return self
        keys = self.list_keys[self["list"]] if by == "list" else self["key"]
        draw = uniform(combine(keys, 1))
        return self.select(draw <= np.quantile(draw, rows / size, method="higher"))

    def split(self, holdout: float = 0.2, *, max_days: float | None = None) -> tuple["ClickLog", "ClickLog"]:
        """The past and the latest `holdout` share of impressions, which spans at most `max_days`."""
        if not 0 < holdout < 1:
            raise SettingsError(f"holdout must be between 0 and 1, not {holdout}.")
        moments = self.moments
        if "time" in self:
            edge = min(round(len(moments) * (1 - holdout)), len(moments) - 1)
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
        if days is None:
            return self
        return self.select(self._ages() <= days)

    def recency(self, half_life_days: float | None) -> Array:
        """A weight for each impression: 1 for the newest, halving with each half-life of age."""
        if half_life_days is None:
            return np.ones(self.impressions, np.float32)
        return (0.5 ** np.minimum(self._ages() / half_life_days, 30)).astype(np.float32)

    def _ages(self) -> Array:
        if "time" not in self:
            raise SettingsError("window_days and half_life_days need a timestamp column in the log.")
        return (self["time"].max() - self["time"]) / DAY

    def blocks(self) -> Iterator[Rows]:
        """Every row, a bounded number at a time."""
        for run in runs_of(self["length"]):
            yield self._rows_of(self.chosen[run])

    def cells_within(self, kind: Array) -> Iterator[tuple[Array, ...]]:
        """An impression, item, position, rows and clicks, added up over the showings of a page within each `kind`."""
        group, keys = pd.factorize(combine(kind, self["page"]))
        examples, shown = self.chosen[first_of(group, len(keys))], np.bincount(group)
        length = self.columns["length"][examples]
        offsets = offsets_of(length)
        clicks = np.zeros(offsets[-1], np.int32)
        sums.add_clicks(self.outcomes, self["start"], self["length"], offsets[group], clicks)
        for run in runs_of(length):
            rows, clicked = self._rows_of(examples[run]), clicks[offsets[run.start] : offsets[run.stop]]
            yield rows.impression, rows.item, rows.position, np.repeat(shown[run], length[run]), clicked

    def rows(self, impressions: slice = slice(None)) -> LogRows:
        """The rows of these impressions; of all by default, so take a `sample` of a large log first."""
        chosen = self.chosen[impressions]
        rows = self._rows_of(chosen)
        impression = np.repeat(np.arange(*impressions.indices(self.impressions)), self.columns["length"][chosen])
        return LogRows(impression, self.items.slot[rows.item], self.item_candidate[rows.item], *rows[2:])

    def row_blocks(self) -> Iterator[LogRows]:
        """Every row, a bounded number at a time."""
        return (self.rows(run) for run in runs_of(self["length"]))

    def mean_logged_rank(self, weight: Array) -> Array:
        """For each item; NaN where no showing recorded one."""
        used = self._used_pages()
        rows = self.pages.rows.take(ranges(self.pages.start[used], self.pages.length[used]))
        known = np.repeat(np.bincount(self["page"], weight)[used], self.pages.length[used]) * (rows["logged_rank"] > 0)
        item = self.items.slot[rows["item"]]
        with np.errstate(invalid="ignore"):
            return (np.bincount(item, known * rows["logged_rank"]) / np.bincount(item, known)).astype(np.float32)

    def all_rows(self) -> Rows:
        return self._rows_of(self.chosen)

    def _rows_of(self, impressions: Array) -> Rows:
        lengths = self.columns["length"][impressions]
        rows = self.pages.rows.take(ranges(self.pages.start[self.columns["page"][impressions]], lengths))
        outcomes = self.outcomes[ranges(self.columns["start"][impressions], lengths)]
        return Rows(
            np.repeat(impressions, lengths),
            np.ascontiguousarray(rows["item"]),
            np.ascontiguousarray(rows["position"]),
            np.ascontiguousarray(rows["logged_rank"]),
            (outcomes & CLICKED > 0).view(np.int8),
            (outcomes & CONVERTED > 0).view(np.int8),
        )

    @property
    def order_is_logged(self) -> Array:
        """Which impressions record the ranker's own order."""
        return (self.pages.rows["logged_rank"][self.pages.start] > 0)[self["page"]]

    def _used_pages(self) -> Array:
        used = np.zeros(len(self.pages.start), bool)
        used[self["page"]] = True
        return np.flatnonzero(used)

    @cached_property
    def _visits(self) -> Visits:
        offsets, impression, start = sums.group_by_page(self["page"], self["start"], len(self.pages.start))
        return Visits(offsets, impression, start, self.outcomes)

    @cached_property
    def items(self) -> Items:
        shown = np.zeros(len(self.item_candidate), bool)
        sums.mark_items(self.pages, self._used_pages(), shown)
        slot = np.cumsum(shown, dtype=np.int32)
        ends = slot[self.list_offsets[1:] - 1]
        lists = np.flatnonzero(np.diff(ends, prepend=0))
        slot -= 1
        offsets = np.concatenate([[0], ends[lists]])
        return Items(slot, self.item_candidate[shown], offsets, lists)

    def sum_by_item(self, tables: Array, layout: Array, weight: Array) -> Array:
        """For each of `items` and each table, the sum of weight x table . (1, click, conversion).

        `tables` has the shape (layouts, deepest position + 1, tables, 3).
        """
        totals = self.scratch.empty((len(self.items.candidate), tables.shape[2]), np.float64)
        totals[:] = 0
        order = self._visits.impression
        sums.sum_by_item(
            self.pages, self._visits, self.items.slot, layout.take(order), weight.take(order), tables, totals
        )
        return totals

    def spread_items(self, values: Array, tables: Array, layout: Array) -> tuple[Array, Array]:
        """The reverse: by impression, the sum of values[item] x table . (1, click, conversion).

        Also returns the plain sums of `values` by layout and position.
        """
        layout = layout.take(self._visits.impression)
        return sums.spread_items(self.pages, self._visits, self.items.slot, layout, tables, values)
