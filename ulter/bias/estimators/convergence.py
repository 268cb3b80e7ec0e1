"""What an iteration says when it runs out of steps."""

import warnings

from sklearn.exceptions import ConvergenceWarning


def warn_unsettled(what: str, steps: int, last_step: float) -> None:
    warnings.warn(
        f"{what} was still moving by {last_step:.2g} after {steps} steps, so it may be off. This usually "
        "means too few clicks on results that changed place: randomise more traffic.",
        ConvergenceWarning,
        stacklevel=3,
    )
