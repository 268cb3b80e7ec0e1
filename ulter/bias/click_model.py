"""ClickModel: what training needs to know of how people look at a page."""

from collections.abc import Sequence
from typing import Protocol

from ulter.arrays import Array
from ulter.bias.feedback import Feedback
from ulter.bias.label import CLICKS, Label
from ulter.logs.log import ClickLog


class ClickModel(Protocol):
    """A fitted account of which results get seen. `Bias` is the position model."""

    @property
    def click_model(self) -> str:
        """Its name, such as "position"."""

    def feedback(
        self, log: ClickLog, label: Label = CLICKS, *, weight: Array | None = None, clips: Sequence[float] = ()
    ) -> Feedback:
        """The label's corrected sums for each of `log.items`.

        Args:
            weight: a positive factor for each impression, such as `log.recency(days)`. The log's own
                `weights` always apply as well.
            clips: the least propensities for which `Feedback.weights` is wanted.
        """
