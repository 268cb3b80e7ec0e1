"""A team's Python files: which of them a learner needs, and how each version of a model keeps to its own copy."""

import ast
import importlib
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

_ONE_AT_A_TIME = threading.RLock()  # a process has one sys.modules


class BundledCode:
    """The code that was saved with one model, in these folders.

    A pickle names its classes by module, and Python keeps one module of a name. So every version would run the code
    of whichever was imported first, unless its own modules take those names while it loads and scores.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(map(str, folders))
        self._names = {path.stem for folder in folders for path in folder.iterdir()}
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Within this block, imports of those names find this model's own modules."""
        if not self._names:
            yield
            return
        with _ONE_AT_A_TIME:
            others = unimport(self._names)
            search_path = sys.path
            sys.modules.update(self._modules)
            sys.path = [*self._folders, *search_path]
            try:
                yield
            finally:
                self._modules = unimport(self._names)
                sys.path = search_path
                sys.modules.update(others)


def unimport(names: Collection[str]) -> dict[str, ModuleType]:
    """Make Python forget these top-level modules and all below them. Returns what it had."""
    return {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names
    }


def needed_by(module: str, root: Path) -> list[Path]:
    """The modules and packages in `root` that this one is or imports, however indirectly. `root` is on sys.path."""
    importlib.invalidate_caches()
    found: set[Path] = set()
    waiting = {module}
    while waiting:
        path = _place_of(waiting.pop().partition(".")[0])
        # A clone of ulter is a workspace too, and ulter is not the team's code.
        if not path or path.parent != root or path in found or path.name == "ulter":
            continue
        sources = list(path.rglob("*.py")) if path.is_dir() else [path]
        if sources:
            found.add(path)
            waiting.update(*map(_imports_in, sources))
    return sorted(found)


def _place_of(name: str) -> Path | None:
    """The file or folder that importing this name would load."""
    spec = PathFinder.find_spec(name)
    if not spec:
        return None
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))


def _imports_in(source: Path) -> Iterator[str]:
    """Those inside functions too."""
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):
        return  # importing it says so, if anything does import it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
