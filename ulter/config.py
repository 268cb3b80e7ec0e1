"""The settings in ulter.toml. Every one has a default, and an unknown key is an error."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from ulter.environment import holds_credentials
from ulter.errors import SettingsError
from ulter.sources.schema import ReadOptions, normalise

# Marks a setting whose value is one of a few words, in any case and with any separators.
Keyword = BeforeValidator(normalise)
FEWEST_SAMPLE_ROWS = 1000


def _known_format(name: str) -> str:
    # The readers are slow to import, and many commands need none.
    from ulter.sources.formats import FORMATS

    if name not in FORMATS:
        raise ValueError(f"must be one of {', '.join(FORMATS)}")
    return name


def is_teams_own(learner: str) -> bool:
    """Whether a learner is named as code to import, such as `module:name`, and so is not one of ulter's."""
    return bool(re.fullmatch(r"\w+([.:]\w+)+", learner))


def _known_learner(name: str) -> str:
    # Imported here, so that reading settings does not load LightGBM for nothing.
    from ulter.ranking.learners import LEARNERS

    if is_teams_own(name):
        return name
    if normalise(name) not in ("auto", *LEARNERS, "position"):
        raise ValueError(
            f"must be auto, {', '.join(LEARNERS)}, position, or your own as module:name"
        )
    return normalise(name)


def _enough_rows(rows: int) -> int:
    if rows and rows < FEWEST_SAMPLE_ROWS:
        raise ValueError(f"must be at least {FEWEST_SAMPLE_ROWS:,}, or 0 to train on every row")
    return rows


def _picks_one_day(query: str) -> bool:
    return bool(re.search(r":start\b", query) and re.search(r":end\b", query))


class Section(BaseModel):
    """A table of ulter.toml. It cannot be changed, and refuses unknown keys. docs/ explains each setting."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class BiasSettings(Section):
    """[bias]: how the position bias is measured, or which curve is assumed."""

    method: Annotated[
        Literal["auto", "randomized", "harvest", "em", "guess", "assumed"], Keyword
    ] = "auto"
    click_model: Annotated[str, Keyword] = "auto"
    by: str | None = None
    trust: bool = True
    curve: list[float] | None = None
    eta: float | None = None
    limits: dict[str, float] = {}

    @model_validator(mode="after")
    def _assumption_is_explicit(self) -> Self:
        has_curve = self.curve is not None or self.eta is not None
        if (self.method == "assumed") != has_curve:
            raise ValueError('method = "assumed" goes together with `curve` or `eta`')
        return self


class TrainSettings(Section):
    """[train]: what the challenger learns from, and with which learner."""

    learner: Annotated[str, AfterValidator(_known_learner)] = "auto"
    preparation: Annotated[Literal["quantile", "standard"], Keyword] = "quantile"
    label: Annotated[Literal["click", "conversion", "value", "mixed"], Keyword] = "click"
    conversion_weight: float = Field(0.5, ge=0, le=1)
    C: float | None = Field(None, gt=0)
    clip: float | None = Field(None, ge=0, le=1)
    window_days: float | None = Field(None, gt=0)
    half_life_days: float | None = Field(None, gt=0)
    context: bool = True
    personalise: bool = True
    warm_start: bool = True
    not_leaks: list[str] = []
    seed: int = Field(0, ge=0, lt=2**31)


class GateSettings(Section):
    """[gate]: how a challenger is judged, and what it takes to be promoted."""

    holdout: float = Field(0.2, gt=0, lt=1)
    holdout_days: float | None = Field(None, gt=0)
    k: int = Field(10, ge=1)
    margin: float = Field(0, ge=0)
    min_effective_clicks: float = Field(100, ge=0)
    segments: list[str] | None = None
    serving_features: list[str] | None = None
    protect: list[Annotated[Literal["conversion", "value"], Keyword]] = ["conversion", "value"]
    manual: bool = False
    renew: bool | None = None


class ServingSettings(Section):
    """[serving]: how the service randomises pages, and which challenger it tests."""

    design: Annotated[
        Literal["none", "swap", "adjacent", "shuffle", "explore", "swap+explore", "auto"], Keyword
    ] = "none"
    share: float = Field(0.1, ge=0, le=1)
    depth: int = Field(10, ge=1)
    cutoff: int | None = Field(None, ge=1)
    challenger: Annotated[int, Field(ge=1)] | Literal["challenger"] | None = None
    test_share: float = Field(0.1, ge=0, le=1)

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if "explore" in self.design and self.cutoff is None:
            raise ValueError(f'design = "{self.design}" needs a `cutoff`')
        return self


class SourceSettings(Section):
    """[source]: the database or bucket from which each run pulls new days of clicks."""

    address: str | None = None
    address_variable: str | None = Field(None, pattern=r"^\w+$")
    query: str | None = None
    since: date | None = None
    late_days: int | None = Field(None, ge=0)

    @property
    def is_set(self) -> bool:
        return bool(self.address or self.address_variable)

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if self.address and (self.address_variable or "://" not in self.address):
            raise ValueError(
                "give either an `address` such as s3://bucket/clicks, or an `address_variable`"
            )
        if self.address and holds_credentials(self.address):
            raise ValueError(
                "`address` holds a secret. Put it in the environment, and name that in `address_variable`"
            )
        if self.query and not _picks_one_day(self.query):
            raise ValueError(
                "`query` must pick one day, as in WHERE time >= :start AND time < :end"
            )
        return self


class RetentionSettings(Section):
    """[retention]: for how many days clicks are kept. By default they are kept for ever."""

    days: int | None = Field(None, ge=1)


class RegistrySettings(Section):
    """[registry]: the names of the registered model and the experiment in MLflow."""

    model: str = Field("ulter-ranker", pattern=r"^[\w.\-]+$")
    experiment: str = Field("ulter", min_length=1)


class ComputeSettings(Section):
    """[compute]: the memory, disk and cluster that a run may use, and its waits before retries."""

    memory_gb: float = Field(4, ge=0.5)
    cache_gb: float = Field(20, ge=0)
    dask: str | None = None
    retry_seconds: list[Annotated[float, Field(ge=0)]] = [5, 30, 120]


class Settings(Section):
    """All of ulter.toml. The keys above the first section say how the log is read."""

    format: Annotated[str, Keyword, AfterValidator(_known_format)] = "table"
    encoding: str = "utf-8"
    time_format: str | None = None
    feature_columns: list[str] = []
    categorical: list[str] = []
    position_base: int | dict[str, int] | None = None
    intervention: (
        Annotated[Literal["none", "swap", "shuffle", "explore", "auto"], Keyword] | None
    ) = None
    click_actions: list[str] = Field(["click"], min_length=1)
    conversion_actions: list[str] = ["purchase"]
    judgment_features: list[str] = []
    padding: list[str | int] = []
    list_separator: str | None = Field(None, min_length=1)
    sample_rows: Annotated[int, AfterValidator(_enough_rows)] = 3_000_000
    columns: dict[str, str | list[str]] = {}
    where: dict[str, str | int | bool | list[str | int | bool]] = {}
    values: dict[str, dict[str, str | int]] = {}
    bias: BiasSettings = BiasSettings()
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()
    serving: ServingSettings = ServingSettings()
    source: SourceSettings = SourceSettings()
    retention: RetentionSettings = RetentionSettings()
    registry: RegistrySettings = RegistrySettings()
    compute: ComputeSettings = ComputeSettings()

    def read_options(self) -> ReadOptions:
        """The settings that the log's readers need."""
        named = [self.bias.by, *(self.gate.segments or ())]
        segments = {normalise(name) for name in named if name}
        private = segments & self._user_columns()
        if private:
            raise SettingsError(
                f"{min(private)} cannot be a segment: segment names appear in reports."
            )
        shared = self.model_dump(include=set(ReadOptions.__dataclass_fields__))
        return ReadOptions(**shared, segments=sorted(segments))

    def _user_columns(self) -> set[str]:
        """The names under which a log may hold its users' ids."""
        mapped = self.columns.get("user_id", [])
        names = [mapped] if isinstance(mapped, str) else mapped
        return {"user_id"} | {normalise(name) for name in names}

    def overridden(self, **changes: object) -> "Settings":
        """With a command's options on top. None leaves a setting as it is."""
        values = self.model_dump()
        for name, change in changes.items():
            if isinstance(change, dict):
                values[name] |= {key: value for key, value in change.items() if value is not None}
            elif change is not None:
                values[name] = change
        return parse_settings(values, "options")

    def decisive(self) -> dict[str, object]:
        """The settings that can change a result."""
        return self.model_dump(exclude={"compute", "registry", "serving", "source", "retention"})


def parse_settings(values: Mapping[str, object], source: str) -> Settings:
    """Check settings and fill in the defaults. An error begins with `source`, which says where they came from."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        lines = [f"{source}: {_explain(fault)}" for fault in error.errors()[:5]]
        raise SettingsError("\n".join(lines)) from None
    # This refuses a segment that would name users.
    settings.read_options()
    return settings


def study_settings(named: Mapping[str, object]) -> Settings:
    """Settings from the keys of [bias], [train] and [gate], given without their sections."""
    sections: dict[str, type[Section]] = {
        "bias": BiasSettings,
        "train": TrainSettings,
        "gate": GateSettings,
    }
    home = {key: name for name, section in sections.items() for key in section.model_fields}
    values: dict[str, dict[str, object]] = {name: {} for name in sections}
    for key, value in named.items():
        if key not in home:
            close = difflib.get_close_matches(key, home, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise SettingsError(f"{key} is not a setting of [bias], [train] or [gate].{hint}")
        values[home[key]][key] = value
    return parse_settings(values, "study")


def load_settings(path: Path) -> Settings:
    try:
        return parse_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.name)
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise SettingsError(f"{path.name} is not valid TOML in UTF-8: {error}") from None


def _explain(fault: ErrorDetails) -> str:
    """One of Pydantic's errors as a sentence. For an unknown key, it suggests the nearest setting."""
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] != "extra_forbidden":
        return f"{key}: {fault['msg'].removeprefix('Value error, ')}."
    homes = dict.fromkeys(Settings.model_fields, "at the top, above every [section]")
    for section, default in Settings():
        if isinstance(default, Section):
            homes |= dict.fromkeys(type(default).model_fields, f"under [{section}]")
    close = difflib.get_close_matches(str(fault["loc"][-1]), homes, 1)
    hint = f" Did you mean {close[0]}, {homes[close[0]]}?" if close else ""
    return f"{key} is not a setting.{hint}"
