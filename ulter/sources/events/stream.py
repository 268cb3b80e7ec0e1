"""A format of JSON events: stage each file, join them all, and give each file's requests back as a click table."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulter.errors import DataError, SettingsError
from ulter.sources.batch import Batch
from ulter.sources.column_types import Counts
from ulter.sources.events.items import feature_names, item_table, staged_updates
from ulter.sources.events.join import Join
from ulter.sources.events.json_events import Record
from ulter.sources.events.reasons import OTHER, REPEATED, accounting_of, names_seen, require_actions
from ulter.sources.events.staging import Parser, Staged, Unpacker, add_counts, stage
from ulter.sources.events.views import Client
from ulter.sources.log_format import Tables, WorkFolder
from ulter.sources.positions import require_files
from ulter.sources.schema import COLUMNS, FILTERED, NO_TIME, OUTCOME_TIMES, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables.batches import name_of


def _itself(record: Record) -> list[Record]:
    return [record]


@dataclass(frozen=True)
class EventFormat:
    """A `LogFormat`, given a function from one JSON record to its events."""

    kind: str  # what messages call a record
    parse: Parser
    view: str = "a request"  # what messages call the event that shows a list
    client: Client = Client()
    unpack: Unpacker = _itself  # the records within a record, each of one person and one time
    sighting: str | None = None  # the action from which a list is rebuilt, if its request has none
    skips_words: bool = False  # a feature that holds mostly words is passed over, not refused

    def __call__(self, files: Tables, work: WorkFolder) -> Tables:
        sources = files.clicks
        options = files.options
        name = name_of(sources)
        if not sources:
            return files
        require_files([source.name for source in sources], options.position_base)
        folders = [
            work.keep(source, partial(stage, source, self.parse, self.unpack, self.kind, options))
            for source in sources
        ]
        staged = [Staged.load(folder) for folder in folders]
        parts = [
            (source, part)
            for source, at in zip(sources, folders, strict=True)
            for part in sorted(at.glob("*/"))
        ]
        counts: dict[str, Counts] = {}
        for file in staged:
            add_counts(counts, file.feature_counts)

        rows = work.scratch() / "rows"
        join = Join([(source.name, part) for source, part in parts], options, rows.parent)
        with join.database:
            self._require_requests(staged, join.action_names(), options, name)
            require_actions(join.action_names(), files, name)
            join.label_actions(self.sighting)
            join.settle_requests(self.client)
            if self.sighting:
                join.drop_lucene_numbers(bool(counts), name)
                join.rebuild_lists()
            join.match()
            join.place_actions()
            join.credit_conversions()
            join.account()
            labels = join.outcomes()
            hashes = join.write_rows(rows)

        if not hashes:
            raise DataError(
                f"{name}: 0 lists are left to learn from. The events set aside: {names_seen(+join.aside)}."
            )

        fields = sorted({field for file in staged for field in file.fields})
        items, repeats = item_table(staged_updates([part for _, part in parts]), options)
        features = list(files.features)
        if items is not None:
            digest = json.dumps(
                [
                    source.digest
                    for source, part in parts
                    if pq.read_metadata(part / "updates").num_rows
                ]
            )
            features.append(
                Source(f"the item events of {sources[0].name}", table=items, digest=digest)
            )
        _require_mapped(
            [*fields, "impression_id", "doc_id", "position", "timestamp", *labels],
            features,
            options,
            name,
        )
        own = (
            feature_names(counts, options)
            if self.skips_words
            else sorted(set(counts) - set(COLUMNS))
        )
        joined = options.after_join(
            position_base=1, feature_columns=[*options.feature_columns, *own]
        )

        of_source = defaultdict(list)
        for number in sorted(hashes):
            of_source[parts[number][0].name].append((number, parts[number][1]))
        clicks = []
        for source in {source.name: source for source in sources}.values():
            own_parts = of_source[source.name]
            if own_parts:
                make = partial(_click_rows, source.name, own_parts, rows, fields, labels, joined)
                own_hashes = [hashes[number] for number, _ in own_parts]
                clicks.append(source.made_by(make, [own_hashes, fields, labels]))
        join.aside[FILTERED] += sum(file.filtered for file in staged)
        join.aside.update({OTHER: sum(file.unused for file in staged), REPEATED: repeats})
        return Tables(
            clicks,
            features,
            joined,
            accounting_of(sum(file.events for file in staged), join.aside, options),
        )

    def _require_requests(
        self, staged: list[Staged], actions: Counter[str], options: ReadOptions, name: str
    ) -> None:
        """Refuse a log in which no event says what was shown."""
        if any(file.requests for file in staged):
            return
        if any(file.filtered_requests for file in staged):
            raise SettingsError(f"where: no request of {name} has {dict(options.where)}.")
        raise DataError(
            f"{name}: no event is {self.view}, so nothing says which results were shown. The names seen: "
            f"{names_seen(actions)}. If one of those shows a list, rename it where you export the events."
        )


def _require_mapped(
    fields: list[str], features: list[Source], options: ReadOptions, name: str
) -> None:
    """Refuse a mapping to a field that no event has, unless a feature table may have it."""
    for ours, theirs in options.columns.items():
        if not features and normalise(theirs) not in map(normalise, fields):
            raise SettingsError(
                f"columns: {ours} is mapped to {theirs!r}, which no event of {name} has."
            )


def _click_rows(
    name: str,
    parts: Sequence[tuple[int, Path]],
    joined: Path,
    fields: list[str],
    labels: list[str],
    options: ReadOptions,
) -> Iterator[Batch]:
    """The joined rows of one file, with the fields that staging put by for their requests and results."""
    for number, folder in parts:
        rows = pq.read_table(joined, filters=pc.field("part") == number, partitioning=None)
        rows = rows.sort_by([("request", "ascending"), ("position", "ascending")])
        requests = pq.ParquetFile(folder / "requests").read(["id", "place"])
        columns = pq.ParquetFile(folder / "columns").read()
        results = pq.ParquetFile(folder / "results").read()
        shown = pq.ParquetFile(folder / "shown").read()
        request = rows["request"]
        result = rows["row_in_part"]
        table = {}
        for field in fields:
            found = [
                own[field].take(at)
                for own, at in ((results, result), (columns, request))
                if field in own.column_names
            ]
            if len(found) > 1:
                found = [pc.coalesce(found[0].cast(pa.string()), found[1])]
            table[field] = found[0] if found else pa.nulls(len(rows), pa.string())
        are_moved = pc.max(rows["shift"]).as_py() or pc.max(rows["page_start"]).as_py()
        for rank in ("original_position", "first_stage_position"):
            if rank in table and are_moved:
                table[rank] = _shifted(
                    table[rank].cast(pa.string()), rows["shift"], rows["page_start"]
                )
        time = rows["time"]
        table |= {
            "impression_id": pc.binary_join_element_wise(
                requests["id"].take(request), rows["id_suffix"], ""
            ),
            "doc_id": pc.coalesce(shown["doc"].take(result), rows["rebuilt_doc"]),
            "position": rows["position"],
            "timestamp": pc.if_else(pc.equal(time, NO_TIME), None, time).cast(pa.timestamp("us")),
            **{label: rows[label] for label in labels},
        }
        for label, column in OUTCOME_TIMES.items():
            table[column] = rows[f"{label}_time"].cast(pa.timestamp("us"))
        # A mapping may point at one of the format's own fields; otherwise ours go by their mapped names.
        names = [
            column if options.their_name(column) in table else options.their_name(column)
            for column in table
        ]
        places = requests["place"].take(request).to_numpy()
        yield Batch(name, pa.table(list(table.values()), names=names), places, "record")


def _shifted(
    ranks: pa.ChunkedArray, shift: pa.ChunkedArray, page_start: pa.ChunkedArray
) -> pa.ChunkedArray:
    """Ranks as text, counted from 1 and across pages. What is no whole number stays, to be refused with its place."""
    is_whole = pc.match_substring_regex(ranks, "^[0-9]{1,9}$")
    whole = pc.if_else(is_whole, ranks, None).cast(pa.int64())
    from_one = pc.add(whole, shift)
    across_pages = pc.if_else(
        pc.less_equal(from_one, page_start), pc.add(from_one, page_start), from_one
    )
    return pc.coalesce(across_pages.cast(pa.string()), ranks)
