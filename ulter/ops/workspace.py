"""A workspace: the folder that holds one ranker's settings, data and results."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path

from filelock import FileLock

from ulter.config import Settings, load_settings
from ulter.errors import DataError, SettingsError
from ulter.ops.files import add_lines, write_atomically
from ulter.sources.source import KINDS, Source
from ulter.sources.tables.batches import sources_of

IGNORED = ("/data/", "/mlruns/", "/reports/", "/exports/", "/.ulter/")
# What a file under data/ holds, by how its name or its top folder's begins.
ROLES = {
    "click": "clicks",
    "impression": "clicks",
    "event": "clicks",
    "feature": "features",
    "judg": "judgments",
}
SERVING_SETTINGS = """\
[serving]
# With "auto", `ulter serve` changes some pages on purpose. It swaps two results on up to 6% of them, to measure
# position bias. It keeps the first stage's order for a control group: half of the visitors for a new champion, and 4%
# once that is proven. It tries results from below the page, learns from each click, and takes off a losing champion.
# With "none", nothing is randomised or held back.
design = "auto"
"""
COMMENTED_SETTINGS = """\
# Every setting has a default; docs/settings.md in ulter's repository lists them all.
# To use one, remove the # before it and before its [section].

# encoding = "cp1252"                 # of text files, if not UTF-8
# time_format = "%d/%m/%Y %H:%M"      # for dates that could be read two ways
# feature_columns = ["bm25", "f_*"]   # columns of the click log that are features
# categorical = ["brand"]             # features that hold categories

# [columns]                           # our name = yours
# doc_id = "sku"

# [values.intervention]               # your value = ours
# 1 = "shuffle"

# [bias]
# method = "auto"                     # or randomized, harvest, em, guess, assumed

# [train]
# learner = "auto"                    # or svm, linear, trees, naive, position
# window_days = 90

# [gate]
# margin = 0.0                        # the lift in DCG@10 that a challenger must clear
# manual = false                      # true: only a person promotes
"""
SETTINGS_TEMPLATE = f"{COMMENTED_SETTINGS}\n{SERVING_SETTINGS}"


def role_of(name: str) -> str | None:
    """What a file under data/ is, by how the name of its top folder, or its own, begins."""
    top = Path(name).parts[1].lower()
    for prefix, role in ROLES.items():
        if top.startswith(prefix):
            return role
    extension = Path(name.lower().removesuffix(".gz")).suffix
    if extension in KINDS:
        raise DataError(
            f"{name}: move it into data/clicks/, data/features/ or data/judgments/, or out of data/."
        )
    return None


@dataclass(frozen=True)
class Workspace:
    """The folder with ulter.toml, data/, mlruns/ and reports/ in it. `root` is its absolute path."""

    root: Path

    @classmethod
    def open(cls, folder: str | Path) -> "Workspace":
        root = Path(folder).resolve()
        if not (root / "ulter.toml").is_file():
            raise SettingsError(
                f"{root} is not a workspace: it has no ulter.toml. Run `ulter init DIR`, or pass -C DIR."
            )
        return cls(root)

    @classmethod
    def create(cls, folder: str | Path, settings: str = SETTINGS_TEMPLATE) -> "Workspace":
        """Add whatever a workspace lacks, and overwrite nothing."""
        root = Path(folder).resolve()
        if root.is_file():
            raise SettingsError(f"{root} is a file, and a workspace is a folder.")
        for name in ("data/clicks", "data/features", "mlruns"):
            (root / name).mkdir(parents=True, exist_ok=True)
        files = {f"expectations/{name}": text for name, text in default_suites().items()}
        files["ulter.toml"] = settings
        for name, text in files.items():
            if not (root / name).exists():
                write_atomically(root / name, text)
        add_lines(root / ".gitignore", IGNORED)
        return cls(root)

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.root / "ulter.toml")

    def sources(self, role: str) -> list[Source]:
        """The files in data/ as they are now. A run reads a recorded version instead."""
        sources = []
        for found in sources_of(self.root / "data", "data"):
            path = Path(found.name)
            name = path.relative_to(self.root).as_posix()
            if role_of(name) == role:
                sources.append(Source(name, path))
        return sources

    def own_path(self, name: str | Path) -> Path:
        """A path in the workspace to write or delete at. It is refused if a link would lead somewhere else."""
        path = self.root / name
        for step in (path, *path.parents):
            if step == self.root:
                break
            if step.is_symlink():
                raise DataError(
                    f"{step.relative_to(self.root)} is a link, and ulter changes nothing through a link. "
                    "Put the real file or folder there, or mount it."
                )
        return path

    def private(self, name: str = "") -> Path:
        """A folder under .ulter/, which holds only what can be made again."""
        folder = self.own_path(Path(".ulter", name))
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def hide_from_dvc(self, pattern: str) -> None:
        """Keep DVC from recording files in data/ that match, such as those that are still being written."""
        add_lines(self.root / ".dvcignore", [pattern])

    def fresh_scratch(self) -> Path:
        """Empty the scratch folder of what a killed run left. Only the holder of the run lock may call this."""
        shutil.rmtree(self.private("scratch"))
        return self.private("scratch")

    def lock(self, name: str) -> FileLock:
        """A lock between processes. The system frees it when its holder dies, however that happens."""
        return FileLock(self.private() / f"{name}.lock", thread_local=False, is_singleton=True)


def default_suites() -> dict[str, str]:
    """The text of each Great Expectations suite that ulter ships, by its file's name."""
    suites = {}
    for file in resources.files("ulter.expectations").iterdir():
        if file.name.endswith(".json"):
            suites[file.name] = file.read_text(encoding="utf-8")
    return suites
