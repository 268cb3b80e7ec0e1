"""A snapshot to a validated log. What is made of each file is cached, so a run works only on new files."""

import json
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from ulter.arrays import Scratch
from ulter.config import Settings
from ulter.errors import DataError
from ulter.logs.assemble import assemble
from ulter.logs.log import ClickLog
from ulter.logs.pieces import click_pieces
from ulter.ops.data.cache import CachedWorkFolder
from ulter.ops.data.indexed_files import IndexedFiles
from ulter.ops.data.jobs import Job, Runner, Workers
from ulter.ops.data.long_log import LongLog
from ulter.ops.data.nights_sample import NightsSample
from ulter.ops.data.validation import Suite, Suites, inspect_log, inspect_rows
from ulter.ops.data.versioning import Snapshot
from ulter.ops.workspace import Workspace, default_suites
from ulter.report.result import Check
from ulter.sources.formats import teams_tables, with_record
from ulter.sources.log_format import Tables
from ulter.sources.record_format import is_recorded
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import Source, name_of


def ingest(
    workspace: Workspace,
    settings: Settings,
    snapshot: Snapshot,
    suites: Suites,
    *,
    runner: Runner | None = None,
) -> tuple[ClickLog, list[Check]]:
    """Read and validate a data version. Returns its log and the checks, or raises if a check blocks the run.

    If the log is dated and has more than `sample_rows` rows, all of it is validated, and a sample is returned.
    """
    sources = _with_digests(snapshot, "clicks")
    if not sources:
        raise DataError("data/clicks/ holds 0 files. Put the click log there.")
    files = Tables(sources, _with_digests(snapshot, "features"), settings.read_options())
    name = name_of(sources)
    workers = Workers(settings.compute.memory_gb, runner)
    scratch = Scratch(settings.compute.memory_gb, workspace.private("scratch"))
    with tempfile.TemporaryDirectory(dir=scratch.folder) as folder:
        work = CachedWorkFolder(Path(folder), workspace.private("cache"), files.options)
        own = teams_tables(files, work)

        def jobs_for(tables: list[Source], suite: Suite | None) -> list[Job]:
            purpose = [suite, asdict(own.options)]
            return [Job(one, own.options, suite, work.folder_for(one, purpose)) for one in tables]

        clicks = jobs_for(own.clicks, suites["clicks"])
        features = jobs_for(own.features, None)
        recorded = [source for source in sources if is_recorded(source.name)]
        indexed = IndexedFiles(clicks, recorded, work)
        sealed = None
        if settings.sample_rows and indexed.are_dated_and_over(settings.sample_rows, workers):
            sealed = LongLog(settings, suites["clicks"], own, indexed, workers, scratch).sealed()
        else:
            own = with_record(own, files, work)
            clicks += jobs_for(own.clicks[len(clicks) :], suites["clicks"])
        workers.read(features if sealed else clicks + features)

    feature_pieces = [piece for job in features for piece in job.pieces()]
    if sealed:
        sample = NightsSample(sealed, feature_pieces, own, name, scratch)
        assembly = sample.assembly(settings.sample_rows)
        checks_by_batch = [checks for seal in sealed.seals for checks in seal.summary.checks]
    else:
        pieces = [piece for job in clicks for piece in job.pieces()]
        assembly = assemble(
            pieces,
            feature_pieces,
            own.options,
            source=name,
            scratch=scratch,
            accounting=own.accounting,
            record=own.record,
        )
        checks_by_batch = [piece.facts["inspection"] for piece in pieces]
    return assembly.log, inspect_log(suites["log"], assembly, checks_by_batch)


def _with_digests(snapshot: Snapshot, role: str) -> list[Source]:
    sources = snapshot.sources(role)
    return [replace(source, digest=snapshot.hashes[source.name]) for source in sources]


def warm_up() -> None:
    """Pay now for what the libraries set up on first use, while there is a server to wait for."""
    one_row = {"impression_id": ["a"], "doc_id": ["b"], "position": [1], "click": [0]}
    sample = Source("sample", table=pa.table(one_row))
    suite = json.loads(default_suites()["clicks.json"])["expectations"]
    list(click_pieces(sample, ReadOptions(), partial(inspect_rows, suite)))
