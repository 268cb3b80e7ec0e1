"""How Numba compiles ulter's loops."""

import gc
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core import event
from numba.extending import register_jitable


def kernel(**options: object) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `njit`, with the GIL released, and with a cache on disk if Numba has a folder that it can write to.

    Users wait for every kernel once after an install. Plain loops compile in a tenth of a second. Making an array
    doubles that, and a sort or a copy between slices takes a second or more, so leave those to the caller.
    """
    options = {"nogil": True, "no_cfunc_wrapper": True, **options}  # no C code calls a kernel

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:
            # Numba runs what its cache holds, so a shared folder such as /tmp is no safe place for one.
            return njit(**options)(function)

    return compiled


def inner_kernel(**options: object) -> Callable[[Callable[..., Any]], Any]:
    """A function that only kernels call. It compiles sooner, as it needs no way in from Python, and no cache."""
    return register_jitable(no_cfunc_wrapper=True, **options)


class _NoCollectionWhileCompiling(event.Listener):
    """Compiling makes so many objects that Python's garbage collector would take a fifth of its time."""

    def __init__(self) -> None:
        # Compilations nest, and Numba runs one thread's at a time.
        self._was_enabled: list[bool] = []

    def on_start(self, _: event.Event) -> None:
        self._was_enabled.append(gc.isenabled())
        gc.disable()

    def on_end(self, _: event.Event) -> None:
        # There is no start to match if this module was imported during somebody's compilation.
        if self._was_enabled and self._was_enabled.pop():
            gc.enable()


event.register("numba:compile", _NoCollectionWhileCompiling())
