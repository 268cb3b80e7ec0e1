"""The kinds of click model that there are."""

from ulter.bias.bias import Bias
from ulter.bias.cascade import Cascade
from ulter.errors import SettingsError

# Each is a `Bias` with its own `click_model`, `measure` and `attention`.
CLICK_MODELS: list[type[Bias]] = [
    Bias,
    Cascade,
]


def click_model_named(name: str) -> type[Bias]:
    known = {kind.click_model: kind for kind in CLICK_MODELS}
    if name not in known:
        raise SettingsError(
            f"click_model must be auto, or one of {', '.join(known)}, not {name!r}."
        )
    return known[name]
