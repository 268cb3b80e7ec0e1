"""Bias: P(click) = alpha x relevance + beta, by layout and position, with its uncertainty."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.feedback import Feedback, correct
from ulter.bias.label import CLICKS, Label
from ulter.bias.layouts import POOLED, Layouts
from ulter.errors import SettingsError, require_format
from ulter.logs.log import ClickLog, Rows
from ulter.tally import Tally

FORMAT_VERSION = 2  # version 1 is the same without `click_model`, and the fields that go with it
GUESS = "guess"  # the method for a log with nothing to measure from
Z95 = 1.959964  # standard errors to each end of a 95% interval
LEAST_PROPENSITY = 1e-4  # so that no inverse weight is infinite
# The odds and decay (see `with_trust`) of the strongest trust bias that the gate allows for when a log cannot
# measure it. It is about that of the simulated users of Vardasbi, Oosterhuis and de Rijke (CIKM 2020).
STRONGEST_TRUST = (6.0, 1.4)
# Alpha is at most this many times the curve's peak: trust can explain no more than the fall in clicks that there is.
HIGHEST_ALPHA = 1.25
WEAKER = 0.9  # the step by which trust is lowered until that holds


@dataclass(frozen=True)
class Finding:
    """The result of one check. It blocks when it is both past its limit and beyond chance."""

    name: str
    size: float
    limit: float
    significant: bool
    message: str

    @property
    def blocking(self) -> bool:
        return self.significant and self.size > self.limit

    @property
    def level(self) -> str:
        if self.blocking:
            return "blocks"
        return "noted" if self.significant else "ok"

    def __str__(self) -> str:
        return f"{self.name} {self.size:.2f} (limit {self.limit:.2f}): {self.message}"


class Curves(NamedTuple):
    """By position: alpha multiplies a result's relevance, and beta is the clicks that any result gets there."""

    alpha: Array
    beta: Array


def with_trust(
    rate: Array, top_rate: Array, positions: Array, odds: Array | float, decay: Array | float
) -> Curves:
    """Split mean click rates into alpha and beta, where trust : relevance = odds x position^-decay.

    With s = the share of a position's clicks that is trust: alpha = rate x (1 - s) / (1 - s at the top), and
    beta = rate x s x top_rate. `rate` and the results are (..., layouts, positions); `top_rate` is (layouts,).
    """
    odds_here = odds * (positions / positions[0]) ** -decay
    share = 1 - 1 / (1 + odds_here)
    alpha = rate * (1 - share) / (1 - share[..., :1])
    beta = rate * share * top_rate[..., None]
    return Curves(alpha, beta)


def extend(known: Array, values: Array, wanted: Array) -> Array:
    """A positive curve at other positions, straight in log-log between the known ones.

    Beyond the last it follows the power law through the first and last known positions, and never
    rises. Before the first it is flat.
    """
    x = np.log(known)
    y = np.log(values)
    at = np.log(np.maximum(wanted, known[0]))

    right = np.minimum(np.searchsorted(x, at), len(x) - 1)
    left = np.maximum(right - 1, 0)
    gap = np.maximum(x[right] - x[left], 1e-12)
    part = np.clip((at - x[left]) / gap, 0, 1)
    between = y[..., left] * (1 - part) + y[..., right] * part

    rise = y[..., -1:] - y[..., :1]
    slope = np.minimum(rise / max(x[-1] - x[0], 1e-12), 0)
    beyond = np.maximum(at - x[-1], 0)
    return np.exp(between + slope * beyond)


@dataclass(frozen=True, repr=False, eq=False)
class Bias:
    """The position model. Another click model is a subclass with its own `click_model`, `measure` and `attention`.

    Arrays are (layout, position). Layout 0 is the pooled curve, which serves any layout never seen.

    Attributes:
        rate: the click rate of an average result, relative to the top. Without trust bias, alpha.
        top_rate: that result's click rate at the top, by layout.
        draws: equally likely values of alpha and beta, (draw, layout, position).
        trust: "measured", "absent" (the log shows none) or "unmeasured".
        trust_bound: the odds and decay of the strongest trust bias that the log leaves open.
    """

    click_model: ClassVar[str] = "position"
    adapts: ClassVar[bool] = False  # whether attention depends on the clicks above

    method: str
    reason: str
    positions: Array
    alpha: Array
    beta: Array
    rate: Array
    top_rate: Array
    draws: Curves
    measured: Array
    by: str | None = None
    layouts: Sequence[str] = (POOLED,)
    trust: str = "unmeasured"
    trust_bound: tuple[float, float] = STRONGEST_TRUST
    findings: Sequence[Finding] = field(default_factory=tuple)

    def __init_subclass__(cls) -> None:
        """Make each click model known by its name."""
        CLICK_MODELS.setdefault(cls.click_model, cls)

    @classmethod
    def assume(cls, curve: Sequence[float] | None = None, *, eta: float | None = None) -> "Bias":
        """A curve with no data behind it: a table from the top down, or (1 / position) ** eta."""
        if (curve is None) == (eta is None):
            raise SettingsError(
                "An assumed curve needs either `curve` (a table) or `eta` (a power law)."
            )
        exponent = float(eta or 0)
        power_law = np.arange(1, 11) ** -exponent
        table = power_law if curve is None else np.asarray(curve, float)
        is_positive = (table > 0) & np.isfinite(table)
        if exponent < 0 or table.ndim != 1 or len(table) < 2 or not is_positive.all():
            raise SettingsError(
                "An assumed curve needs two or more positive values, or an eta of 0 or more."
            )
        alpha = (table / table[0])[None]
        source = "a table" if eta is None else f"the power law (1/position)^{eta:g}"
        return cls(
            method="assumed",
            reason=f"The curve is an assumption ({source}), not a measurement.",
            positions=np.arange(1, len(table) + 1),
            alpha=alpha,
            beta=0 * alpha,
            rate=alpha,
            top_rate=np.zeros(1),
            draws=Curves(alpha[None], 0 * alpha[None]),
            measured=np.zeros(len(table), bool),
        )

    @classmethod
    def measure(cls, log: ClickLog) -> dict[str, Array | float]:
        """The fields that a subclass adds. The curve is then measured with the attention that they give."""
        return {}

    def attention(self, rows: Rows) -> Array:
        """For the rows of whole impressions, the chance that the person was looking, given the rows above.

        P(click) = attention x (alpha x relevance + beta).
        """
        return 1.0 - rows.unseen

    def varies_in(self, log: ClickLog) -> bool:
        """Whether attention is anything but 1. If not, sums are far faster."""
        return self.adapts or log.has_unseen

    @property
    def habit(self) -> str:
        """A sentence for reports on how this model takes people to behave."""
        return "Clicks are taken to depend on position alone (the position model)."

    def reach(self, positions: Array) -> Array:
        """The mean attention at these positions, in the traffic that this was measured on."""
        return np.ones(len(positions))

    def worth_of_a_click(self, positions: Array) -> Array:
        """The clicks that a page gains for each one that the result at these positions would gain on its own."""
        return np.ones(len(positions))

    def tally(self, log: ClickLog, weight: Array) -> Tally:
        """The log's sums, in cells that this model tells apart."""
        attention = self.attention(log.rows()) if self.varies_in(log) else None
        return log.tally(self.layout_of(log), weight, attention)

    def feedback(
        self,
        log: ClickLog,
        label: Label = CLICKS,
        *,
        weight: Array | None = None,
        clips: Sequence[float] = (),
    ) -> Feedback:
        """The label's corrected sums for each of `log.items`.

        Args:
            weight: a positive factor for each impression, such as `log.recency(days)`. The log's own `weights`
                always apply as well.
            clips: the least propensities for which `Feedback.weights` is wanted.
        """
        return correct(log, self, label, weight, clips)

    @property
    def assumed(self) -> bool:
        """Whether the curve was assumed or guessed, and not measured."""
        return self.method in ("assumed", GUESS)

    @property
    def blocking(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.blocking]

    def at(self, positions: Array, *, draws: bool = False) -> Curves:
        """Alpha and beta at any positions; see `extend` for those that the curve does not hold."""
        alpha, beta = self.draws if draws else (self.alpha, self.beta)
        positions = np.asarray(positions)
        alpha = np.maximum(extend(self.positions, alpha, positions), LEAST_PROPENSITY)
        if not beta.any():
            return Curves(alpha, np.zeros_like(alpha))
        positive_beta = np.maximum(beta, 1e-12)
        return Curves(alpha, extend(self.positions, positive_beta, positions))

    def layout_of(self, log: ClickLog) -> Array:
        """Each impression's row in `alpha` and `beta`."""
        return Layouts(self.by, self.layouts).of(log)

    def bent(self, power: float) -> "Bias":
        """A flatter (power < 1) or steeper curve."""
        factor = self.rate ** (power - 1)
        draws = Curves(self.draws.alpha * factor, self.draws.beta * factor)
        return replace(
            self,
            alpha=self.alpha * factor,
            beta=self.beta * factor,
            rate=self.rate * factor,
            draws=draws,
        )

    def most_trusting(self, top_rate: Array) -> "Bias":
        """The same click rates, explained by as much trust bias as the log leaves open."""
        odds, decay = self.trust_bound
        highest = HIGHEST_ALPHA * self.rate[0].max()
        alpha, beta = with_trust(self.rate, top_rate, self.positions, odds, decay)
        while alpha[0].max() > highest:
            odds *= WEAKER
            alpha, beta = with_trust(self.rate, top_rate, self.positions, odds, decay)
        draws = with_trust(self.draws.alpha, top_rate, self.positions, odds, decay)
        return replace(self, alpha=alpha, beta=beta, draws=draws)

    def to_frame(self) -> pd.DataFrame:
        """position, propensity, low, high (95%), measured; offset with trust bias; the layout if `by`."""
        spread = np.exp(Z95 * np.log(self.draws.alpha).std(axis=0))
        columns = {
            "propensity": self.alpha,
            "low": self.alpha / spread,
            "high": self.alpha * spread,
        }
        if self.trust == "measured":
            columns["offset"] = self.beta
        frames = []
        # The pooled curve is left out if there are layouts with their own.
        first_row = 1 if len(self.layouts) > 1 else 0
        for row in range(first_row, len(self.layouts)):
            frame = pd.DataFrame({"position": self.positions})
            for name, table in columns.items():
                frame[name] = table[row]
            frame["measured"] = self.measured
            if self.by:
                frame[self.by] = self.layouts[row]
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.3f}".format, max_rows=40)
        notes = [f"{finding.level}: {finding}" for finding in self.findings if finding.significant]
        return "\n".join([self.reason, table, *notes])

    def to_dict(self) -> dict[str, Any]:
        """The stored form, as JSON."""
        stored = dict(vars(self))
        for name, value in stored.items():
            if isinstance(value, np.ndarray):
                stored[name] = value.tolist()
        stored["draws"] = {
            "alpha": np.round(self.draws.alpha, 7).tolist(),
            "beta": np.round(self.draws.beta, 7).tolist(),
        }
        stored["findings"] = [asdict(finding) for finding in self.findings]
        return {
            "format": "ulter bias",
            "version": FORMAT_VERSION,
            "click_model": self.click_model,
            **stored,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Bias":
        """The stored bias, as an instance of its own click model's class."""
        require_format(stored, "ulter bias", FORMAT_VERSION)
        kind = click_model_named(stored.get("click_model", Bias.click_model))
        values = {
            name: value
            for name, value in stored.items()
            if name not in ("format", "version", "click_model")
        }
        for part in fields(kind):
            if part.type == Array:
                values[part.name] = np.array(stored[part.name])
        draws = stored["draws"]
        values["draws"] = Curves(np.array(draws["alpha"]), np.array(draws["beta"]))
        values["findings"] = [Finding(**finding) for finding in stored["findings"]]
        return kind(**values)


# By name. Each subclass of `Bias` adds itself.
CLICK_MODELS: dict[str, type[Bias]] = {Bias.click_model: Bias}


def click_model_named(name: str) -> type[Bias]:
    if name not in CLICK_MODELS:
        known = ", ".join(CLICK_MODELS)
        raise SettingsError(f"click_model must be auto, or one of {known}, not {name!r}.")
    return CLICK_MODELS[name]
