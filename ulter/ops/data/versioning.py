"""DVC: record data/, read a recorded version from the cache, and share versions with a remote.

Nothing here writes to data/ or to git.
"""

import hashlib
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from dvc.config import Config, ConfigError
from dvc.exceptions import (
    CyclicGraphError,
    OutputDuplicationError,
    OverlappingOutputPathsError,
    PrettyDvcException,
)
from dvc.fs import AuthError, RemoteMissingDepsError
from dvc.lock import LockError
from dvc.repo import Repo
from dvc.rwlock import RWLockFileCorruptedError
from dvc.scm import SCM, SCMError
from dvc.utils.serialize import ParseError, load_yaml
from dvc_data.hashfile.hash_info import HashInfo

from ulter.errors import DataError, PassingError, SettingsError
from ulter.ops.data import ownership
from ulter.ops.data.stamps import Stamp, Stamps, read_stamps, write_stamps
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.record_format import is_recorded
from ulter.sources.tables.batches import Source, is_stray

QUIET_SECONDS = 1.0  # a file that changed more recently than this may still be growing
PATIENCE_SECONDS = 15.0  # after this the step fails, and the flow's own retries wait longer
ATTEMPTS = 3  # one may find a crash's lock, and the next a damaged object in the cache

Listing = dict[str, str]  # by a file's name in the workspace, its hash


@dataclass(frozen=True)
class Snapshot:
    """One version of data/. Its sources are objects in DVC's cache, which nothing edits."""

    version: str
    hashes: dict[str, str]  # by the file's name in the workspace
    paths: dict[str, Path]

    def sources(self, role: str) -> list[Source]:
        """Its files of clicks, features or judgments, in order of name."""
        names = [name for name in sorted(self.hashes) if role_of(name) == role]
        return [Source(name, self.paths[name]) for name in names]


@contextmanager
def repository(workspace: Workspace, known_hashes: Path | None = None) -> Iterator[Repo]:
    """The workspace as a DVC repository, set up if need be. DVC's errors become plain ones.

    `known_hashes` is a folder in which DVC keeps the hashes of files from call to call. By default it keeps none.
    """
    # `dvc init` would stage files in the user's git index, and these two files are all that it makes.
    defaults = {
        ".gitignore": "/config.local\n/tmp\n/cache\n",
        "config": "[core]\n    check_update = false\n    analytics = false\n",
    }
    for name, text in defaults.items():
        if not (workspace.root / ".dvc" / name).exists():
            write_atomically(workspace.root / ".dvc" / name, text)
    # DVC searches every folder for its own files, and ulter's cache has thousands.
    if not (workspace.private() / ".dvcignore").exists():
        write_atomically(workspace.private() / ".dvcignore", "*\n")
    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    logging.getLogger("dvc_data").setLevel(logging.CRITICAL)
    logging.getLogger("dvc_objects").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(dir=workspace.private("scratch")) as scratch:
        state = str(known_hashes or scratch)
        core = {"no_scm": True, "autostage": False, "check_update": False, "site_cache_dir": state}
        try:
            _follow_git(workspace)
            config = {"core": core, "cache": {"type": ["reflink", "copy"]}}
            with Repo(str(workspace.root), config=config) as repo:
                yield repo
        except LockError:
            raise PassingError(
                "Another DVC command is at work in this workspace, and holds its lock."
            ) from None
        except ConfigError as error:
            raise SettingsError(f"DVC cannot use its settings in .dvc/: {error}") from None
        except (OverlappingOutputPathsError, OutputDuplicationError) as error:
            raise SettingsError(
                f"ulter records all of data/ in data.dvc, so no other DVC file may track a part of it. {error}"
            ) from None
        except (CyclicGraphError, PrettyDvcException) as error:
            raise SettingsError(
                f"DVC cannot use a pipeline file in this workspace: {error}"
            ) from None


def _follow_git(workspace: Workspace) -> None:
    """Keep `no_scm` true to the facts, for the user's own `dvc` commands.

    Outside git they fail without it. Inside, `dvc gc --all-commits` would see no commits with it, and
    delete the data of every earlier model. It goes in config.local, so that no clone inherits it.
    """
    try:
        with closing(SCM(str(workspace.root))) as git:
            in_git = not git.is_ignored(str(workspace.root / "data.dvc"))
    except SCMError:
        in_git = False
    config = Config(str(workspace.root / ".dvc"), validate=False)
    if in_git:
        for level in ("repo", "local"):
            if "no_scm" in config.load_one(level)["core"]:
                with config.edit(level, validate=False) as settings:
                    del settings["core"]["no_scm"]
    elif "no_scm" not in config.load_one("local")["core"]:
        with config.edit("local", validate=False) as settings:
            settings["core"]["no_scm"] = True


def record(workspace: Workspace) -> Snapshot:
    """Record data/ in data.dvc, once its files have stopped changing."""
    with workspace.lock("data"):  # meanwhile `ulter serve` may add files, and merges none
        return _record(workspace)


def _record(workspace: Workspace) -> Snapshot:
    data = workspace.root / "data"
    linked = linked_folders(workspace)
    if linked:
        raise DataError(
            f"{linked[0]} is a link to a folder, which DVC does not follow. Copy its files."
        )
    for _ in range(ATTEMPTS):
        before = _settled(data)
        if not before:
            raise DataError(
                "data/ holds 0 files. Put the click log in data/clicks/, and feature tables in data/features/."
            )
        previous = current_version(workspace)
        if previous:
            ownership.note_recorded(workspace, [previous])
        else:
            # A crash may have cut it short, and everything in it is about to be computed again.
            (workspace.root / "data.dvc").unlink(missing_ok=True)
        stamps_file = workspace.private("hashes") / "stamps.json"
        known = _take_stamps(stamps_file, before)
        with repository(workspace, stamps_file.parent) as repo:
            try:
                (stage,) = repo.add(str(data), relink=False)
            except RWLockFileCorruptedError:
                Path(repo.tmp_dir, "rwlock").unlink()
                continue
            version = stage.outs[0].hash_info.value
            ownership.note_recorded(workspace, [version])
            snapshot = _verified(repo, version, known)
        if snapshot and _stamps(data, before) == before:
            objects = {path: Stamp.of(path) for path in snapshot.paths.values()}
            write_stamps(stamps_file, before | objects)
            return snapshot
    raise PassingError("data/ could not be recorded: its files keep changing, or the disk is full.")


def _take_stamps(file: Path, now: Stamps) -> Stamps:
    """The stamps that data/ and its objects had when they were last recorded. DVC keeps its hashes beside that file.

    DVC would miss an edit that kept a file's size and mtime, so after one it must hash everything again. So too after
    a run that failed here, which is why the file is removed.
    """
    known = read_stamps(file)
    file.unlink(missing_ok=True)
    is_hidden = (stamp.hides_a_change_since(known.get(path, stamp)) for path, stamp in now.items())
    if not known or any(is_hidden):
        shutil.rmtree(file.parent)
    return known


def linked_folders(workspace: Workspace) -> list[Path]:
    """The links to folders in data/, by their names in the workspace."""
    data = workspace.root / "data"
    paths = [data, *data.rglob("*")]
    links = [path for path in paths if path.is_symlink() and path.is_dir()]
    return [path.relative_to(workspace.root) for path in links]


def current_version(workspace: Workspace) -> str | None:
    """The version that data.dvc names. None if there is no such file, or a crash has cut it short."""
    try:
        output = load_yaml(workspace.root / "data.dvc")["outs"][0]
        version = str(output["md5"])
        path = str(output["path"] or "")
    except (FileNotFoundError, ParseError, LookupError, TypeError):
        return None
    if path == "data":
        return version
    # The file may have been cut short in the middle of that word.
    if "data".startswith(path):
        return None
    raise SettingsError(
        f"data.dvc tracks {path}, and ulter needs that name for data/. Rename the file."
    )


def other_outputs(repo: Repo) -> set[str]:
    """The objects that the team's own DVC files and pipelines in this workspace name."""
    data = Path(repo.root_dir, "data")
    outputs = [output for output in repo.index.outs if Path(output.fs_path) != data]
    return {output.hash_info.value for output in outputs if output.hash_info}


def _stamps(data: Path, paths: Iterable[Path]) -> Stamps:
    stamps = {}
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file() and not is_stray(path.relative_to(data)):
                stamps[path] = Stamp.of(path)
    return stamps


def _settled(data: Path) -> Stamps:
    """Wait until no file in data/ is being written, and return their stamps."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        stamps = _stamps(data, data.rglob("*"))
        busy = _just_changed(stamps) + _open_for_writing(stamps)
        if not busy:
            return stamps
        if time.monotonic() > deadline:
            raise PassingError(
                f"{busy[0].relative_to(data.parent)} is still being written. Write it under a name that "
                "starts with a dot, and rename it when it is complete."
            )
        time.sleep(QUIET_SECONDS / 2)


def _just_changed(stamps: Stamps) -> list[Path]:
    """The files that may still be growing. Those of the service appear whole, so they never count."""
    now = time.time()
    return [
        path
        for path, stamp in stamps.items()
        if abs(now - stamp.changed / 1e9) < QUIET_SECONDS and not is_recorded(path.name)
    ]


def _open_for_writing(stamps: Stamps) -> list[Path]:
    paths = []
    for process in psutil.process_iter(["open_files"]):
        for file in process.info["open_files"] or ():
            if getattr(file, "mode", "r") != "r" and Path(file.path) in stamps:
                paths.append(Path(file.path))
    return paths


def object_path(repo: Repo, digest: str) -> Path:
    return Path(repo.cache.local.oid_to_path(digest))


def hash_of(path: Path) -> str:
    """A file's MD5, which is its name in DVC."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest()


def is_intact(repo: Repo, digest: str) -> bool:
    """Check an object against its name, and delete it if it is damaged, so that DVC writes it again."""
    path = object_path(repo, digest)
    if not path.exists():
        return False
    if hash_of(path) == digest.removesuffix(".dir"):
        return True
    path.unlink()
    return False


def listing(repo: Repo, version: str) -> Listing:
    """The files of a data version that is in the cache."""
    entries = json.loads(object_path(repo, version).read_bytes())
    return {f"data/{entry['relpath']}": entry["md5"] for entry in entries}


def _verified(repo: Repo, version: str, known: Stamps) -> Snapshot | None:
    """A version from the cache, or None if any part of it is missing or damaged.

    An object is not read if it still has the stamp with which it is `known` to be sound.
    """

    def is_sound(digest: str) -> bool:
        path = object_path(repo, digest)
        return (path.exists() and Stamp.of(path) == known.get(path)) or is_intact(repo, digest)

    if not is_intact(repo, version):
        return None
    files = listing(repo, version)
    # Every file is checked, so that all the damaged ones are deleted in one pass.
    damaged = [digest for digest in set(files.values()) if not is_sound(digest)]
    if damaged:
        return None
    hashes = {name: digest for name, digest in files.items() if not is_stray(Path(name))}
    paths = {name: object_path(repo, digest) for name, digest in hashes.items()}
    return Snapshot(version, hashes, paths)


@contextmanager
def reaching_remote(repo: Repo, direction: str) -> Iterator[None]:
    """Turn the errors of DVC's remote into plain ones. `direction` is the verb for the message."""
    try:
        yield
    except (RemoteMissingDepsError, ImportError):
        remote = repo.config["core"]["remote"]
        scheme, _, _ = repo.config["remote"][remote]["url"].partition(":")
        raise SettingsError(
            f'The DVC remote needs its plugin: pip install "dvc[{scheme}]"'
        ) from None
    except AuthError as error:
        raise SettingsError(f"The DVC remote refuses this user: {error}") from None
    except (ConfigError, LockError):
        raise
    except Exception as error:  # each kind of remote has errors of its own
        raise PassingError(f"Could not {direction} data with the DVC remote: {error}") from None


def transfer(repo: Repo, direction: str, digests: Iterable[str]) -> None:
    """Copy these objects to or from the remote. `direction` is push or pull."""
    objects = [HashInfo("md5", digest) for digest in digests]
    with reaching_remote(repo, direction):
        copy = repo.cloud.push if direction == "push" else repo.cloud.pull
        failed = copy(objects).failed
    if failed:
        raise PassingError(f"Could not {direction} {len(failed)} files with the DVC remote.")


def push(workspace: Workspace, versions: Iterable[str]) -> None:
    """Send these versions to the default remote, if there is one. `dvc push` sends only the newest."""
    with repository(workspace) as repo:
        if repo.config["core"].get("remote"):
            digests = set()
            for version in set(versions):
                if is_intact(repo, version):
                    digests.add(version)
                    digests.update(listing(repo, version).values())
            transfer(repo, "push", digests)


def recall(workspace: Workspace, version: str) -> Snapshot:
    """An earlier version, checked against its hashes, from the cache or else the remote."""
    with repository(workspace) as repo:
        snapshot = _verified(repo, version, {})
        if snapshot is None and repo.config["core"].get("remote"):
            transfer(repo, "pull", [version])
            if is_intact(repo, version):
                transfer(repo, "pull", listing(repo, version).values())
            snapshot = _verified(repo, version, {})
    if snapshot is None:
        raise DataError(
            f"Data version {version} is missing or damaged, both in DVC's cache and on its remote, if there is one."
        )
    return snapshot
