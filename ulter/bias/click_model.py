"""Click models: what training needs to know of how people look at a page, and the kinds that there are."""

from collections.abc import Sequence
from typing import Protocol

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.cascade import Cascade
from ulter.bias.feedback import Feedback
from ulter.bias.label import CLICKS, Label
from ulter.errors import SettingsError
from ulter.logs.log import ClickLog

# Each is a `Bias` with its own `click_model`, `measure` and `attention`.
CLICK_MODELS: list[type[Bias]] = [
    Bias,
    Cascade,
]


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


def click_model_named(name: str) -> type[Bias]:
    known = {kind.click_model: kind for kind in CLICK_MODELS}
    if name not in known:
        raise SettingsError(f"click_model must be auto, or one of {', '.join(known)}, not {name!r}.")
    return known[name]
