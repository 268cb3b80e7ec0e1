"""Tally: the named sums that statistics see in place of pages and rows. `ClickLog.tally` makes one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from ulter.arrays import Array


@dataclass(frozen=True, eq=False, repr=False)
class Tally:
    """A table with an entry for each cell: one item, shown in one layout and position.

    `shown`, `click`, `conversion` and `value` are its sums, in which each impression counts `weight` times.
    A cell may have several entries, so add them up and never look one up.
    """

    item: Array  # a place in the log's `items`
    layout: Array
    position: Array
    logged_rank: Array  # 0 where a shuffle did not record it
    attention: Array  # see `Bias.attention`; 1 under the position model
    weight: Array  # (impressions,)
    _group: Array  # (impressions,); those of one group show the same cells
    _shows: csr_array  # (groups, cells)
    _outcomes: dict[str, csr_array]  # each (impressions, cells)

    @cached_property
    def shown(self) -> Array:
        return self._shows.T @ np.bincount(self._group, self.weight)

    @cached_property
    def click(self) -> Array:
        return self._outcomes["click"].T @ self.weight

    @cached_property
    def conversion(self) -> Array:
        return self._outcomes["conversion"].T @ self.weight

    @cached_property
    def value(self) -> Array:
        return self._outcomes["value"].T @ self.weight

    def values_of_conversions(self) -> Array:
        """Each one's own, where it is above 0."""
        values = self._outcomes["value"].data
        return values[values > 0]

    def each_conversion(self) -> tuple[Array, Array, Array]:
        """The impression, the cell and the value of each. In a log with no values, each is worth 1."""
        values = self._outcomes["value"]
        impression = np.repeat(np.arange(values.shape[0]), np.diff(values.indptr))
        return impression, values.indices, values.data

    def reweighted(self, weight: Array) -> "Tally":
        return replace(self, weight=weight)

    def at(self, table: Array) -> Array:
        """A (layouts, deepest position + 1) table's value at each cell, times the cell's attention."""
        return table.take(self.layout * table.shape[1] + self.position) * self.attention

    def by_position(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The reverse: (cells,) to a table of this shape, which sums values x attention."""
        place = self.layout * shape[1] + self.position
        sums = np.bincount(place, values * self.attention, shape[0] * shape[1])
        return sums.reshape(shape)

    def by_item(self, values: Array) -> Array:
        """(cells,) to (items,): the sum over each item's cells."""
        return np.bincount(self.item, values)

    def mean_logged_rank(self) -> Array:
        """(items,): the mean place in the ranker's own order, from 1; NaN if no showing recorded it."""
        ranked = self.shown * (self.logged_rank > 0)
        with np.errstate(invalid="ignore"):
            return self.by_item(ranked * self.logged_rank) / self.by_item(ranked)

    def by_impression(self, values: Array, outcome: str | None = None) -> Array:
        """(cells,) to (impressions,): the sum over each impression's rows, or over those with an outcome."""
        if outcome:
            return self._outcomes[outcome] @ values
        by_group = self._shows @ values
        return by_group.take(self._group)
