"""How Numba compiles ulter's loops."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(**options: object) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `njit`, with the GIL released, and with a cache on disk if Numba has a folder that it can write to."""

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:
            # Numba runs what its cache holds, so a shared folder such as /tmp is no safe place for one.
            return njit(nogil=True, **options)(function)

    return compiled
