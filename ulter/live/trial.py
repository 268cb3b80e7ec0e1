"""One champion against the control group: the sums, and the lifts that follow from them.

A page in the control group weighs 1 - share, and one of the champion's weighs share. Both arms then hold the same mix
of days whatever the share was on each, so a sale cannot pass for a lift. Errors come from the spread between groups of
visitors, which allows for people who come back.
"""

import base64
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np

from ulter.arrays import TINY, Array
from ulter.live.lift import Lift
from ulter.live.plan import GROUPS

BLOCK_PAGES = 500
BLOCKS_OF_A_SIZE = (
    3  # before the oldest two are merged; so their number grows with the logarithm of the pages
)
CHAMPION, CONTROL = 0, 1
# What is summed. All but ORDERS are weighted. USUAL_CLICKS are those of the page's query, and take out its noise.
PAGES, USUAL_CLICKS, CLICKS, CONVERSIONS, VALUE, ORDERS = range(6)
OUTCOMES = {"clicks": CLICKS, "conversions": CONVERSIONS, "value": VALUE}
FEWEST_ORDERS, FEWEST_CONTROL_ORDERS = 40, 5
FEWEST_GROUPS = 8  # in each arm
FEWEST_PAGES = 200
LEAST_SUM = 1e-9  # a divisor in place of 0, within float32
LEAST_RATE = 0.05  # of the two arms' mean, so that an arm with no hits has a logarithm


class StoredBlock(TypedDict):
    """A `Block`, with its sums as little-endian float32 in base 64."""

    first_page: int
    latest_time: int
    sums: str


@dataclass
class Block:
    """Pages that were served one after another. `sums` is (what is summed, arms, groups)."""

    first_page: int
    latest_time: int = 0
    sums: Array = field(default_factory=lambda: np.zeros((ORDERS + 1, 2, GROUPS), np.float32))


class Trial:
    """Pages are numbered from 0 as they are counted. Recent ones are kept in small blocks, and old ones in large."""

    def __init__(self) -> None:
        self.pages = 0
        self.blocks = [Block(0)]
        self._first_pages = [0]

    def add(self, page: int, column: int, arm: int, group: int, amount: float) -> None:
        """An outcome goes to its page's block, however late it comes."""
        block = self.blocks[bisect_right(self._first_pages, page) - 1]
        block.sums[column, arm, group] += amount

    def count_pages(self, count: int, time: int) -> bool:
        """Returns whether that filled a block, which is when to look at the lifts."""
        self.pages += count
        newest = self.blocks[-1]
        newest.latest_time = max(newest.latest_time, time)
        if self.pages - newest.first_page < BLOCK_PAGES:
            return False
        self.blocks.append(Block(self.pages, newest.latest_time))
        self._merge_old_blocks()
        return True

    def _merge_old_blocks(self) -> None:
        for index in reversed(range(len(self.blocks) - BLOCKS_OF_A_SIZE - 1)):
            older, newer = self.blocks[index : index + 2]
            end = self.blocks[index + 2].first_page
            if (end - older.first_page) * BLOCKS_OF_A_SIZE <= self.pages - end:
                older.sums += newer.sums
                older.latest_time = newer.latest_time
                del self.blocks[index + 1]
        self._first_pages = [block.first_page for block in self.blocks]

    def lifts(self, outcome: str, until: int | None = None) -> dict[int, Lift]:
        """By the page that it starts from, the lift over all later pages, wherever those are enough to give one.

        With `until`, only blocks that were served before that time count.
        """
        blocks = [block for block in self.blocks if until is None or block.latest_time <= until]
        if not blocks:
            return {}
        column = OUTCOMES[outcome]

        def from_each_block_on(which: int) -> Array:
            sums = np.empty((len(blocks), 2, GROUPS), np.float32)
            total = np.float32(0)
            for index in reversed(range(len(blocks))):
                total = np.add(total, blocks[index].sums[which], out=sums[index])
            return sums

        pages = from_each_block_on(PAGES)
        hits = from_each_block_on(column)
        is_enough = (np.count_nonzero(pages, axis=2) >= FEWEST_GROUPS).all(axis=1)
        if column == CLICKS:
            is_enough &= (
                self.pages - np.array([block.first_page for block in blocks]) >= FEWEST_PAGES
            )
            usual = from_each_block_on(USUAL_CLICKS)
        else:
            orders = from_each_block_on(ORDERS).sum(axis=2)
            is_enough &= orders.sum(axis=1) >= FEWEST_ORDERS
            is_enough &= orders[:, CONTROL] >= FEWEST_CONTROL_ORDERS
            usual = np.zeros_like(hits)
        log_ratios, errors = _log_ratios(pages, hits, usual)
        is_enough &= errors > 0
        return {
            blocks[index].first_page: Lift(float(log_ratios[index]), float(errors[index]))
            for index in np.flatnonzero(is_enough)
        }

    def latest_click_ratio(self) -> float:
        """The champion's clicks a page in the latest full block, over those in the whole trial. 1 if unknown."""
        full = [block.sums[:, CHAMPION].sum(axis=1) for block in self.blocks[:-1]]
        if not full:
            return 1.0
        latest = full[-1]
        whole = np.sum(full, axis=0)
        if not (latest[PAGES] > 0 and whole[CLICKS] > 0):
            return 1.0
        return float((latest[CLICKS] / latest[PAGES]) / (whole[CLICKS] / whole[PAGES]))

    def to_dict(self) -> tuple[int, list[StoredBlock]]:
        blocks = [
            StoredBlock(
                first_page=block.first_page,
                latest_time=block.latest_time,
                sums=base64.b64encode(block.sums.astype("<f4").tobytes()).decode(),
            )
            for block in self.blocks
        ]
        return self.pages, blocks

    @classmethod
    def from_dict(cls, stored: tuple[int, list[StoredBlock]]) -> "Trial":
        trial = cls()
        trial.pages, blocks = stored
        trial.blocks = []
        for block in blocks:
            sums = np.frombuffer(base64.b64decode(block["sums"]), "<f4").reshape(-1, 2, GROUPS)
            trial.blocks.append(Block(block["first_page"], block["latest_time"], sums.copy()))
        trial._first_pages = [block.first_page for block in trial.blocks]
        return trial


def _log_ratios(pages: Array, hits: Array, usual: Array) -> tuple[Array, Array]:
    """For each span of pages, from sums that are (spans, arms, groups). The errors are the delta method's."""
    weight = pages.sum(axis=2, dtype=float) + TINY
    surplus = hits - usual
    mean_surplus = surplus.sum(axis=2) / weight
    mean_usual = usual.sum(axis=(1, 2)) / weight.sum(axis=1)
    rate = mean_usual[:, None] + mean_surplus
    rate = np.maximum(rate, LEAST_RATE * np.abs(rate).mean(axis=1, keepdims=True) + TINY)

    # Each group's part in the logarithm of each arm's rate. A group may have been in both arms.
    influence = surplus - mean_surplus[..., None].astype(np.float32) * pages
    influence *= 1 / np.maximum(weight * rate, LEAST_SUM)[..., None]
    products = np.einsum("sag,sbg->sab", influence, influence).astype(float)
    champion, control = products[:, CHAMPION, CHAMPION], products[:, CONTROL, CONTROL]
    covariance = products[:, CHAMPION, CONTROL]

    # A small control group may happen to show little spread, so it is given at least the champion's.
    concentration = np.einsum("sag,sag->sa", pages, pages) / np.maximum(weight, LEAST_SUM) ** 2
    fewer_groups = concentration[:, CONTROL] / (concentration[:, CHAMPION] + TINY)
    control = np.maximum(control, champion * fewer_groups)
    variance = np.maximum(champion + control - 2 * covariance, 0)
    return np.log(rate[:, CHAMPION] / rate[:, CONTROL]), np.sqrt(variance)
