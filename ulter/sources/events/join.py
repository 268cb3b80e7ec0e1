"""Which result of which request each action is about. DuckDB joins the staged files, and spills to disk.

Each step leaves a table for the next:

    requests   one for each showing, which `views` puts together from the views that share an id
    actions    with `latest`, the showing that each is about
    shown      a row for each result of a showing
    matches    every place at which an action's result was shown
    placed     the one of those at which the action counts
    credited   the conversions that count at their person's latest click instead
    fates      where the actions count, or why they do not
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ulter.errors import DataError
from ulter.sources.events import reasons
from ulter.sources.events.gather import TABLES, gather
from ulter.sources.events.showings import Entry
from ulter.sources.events.views import Client
from ulter.sources.positions import declared_base, position_bases
from ulter.sources.schema import (
    CREDIT_DAYS,
    DAY,
    NO_TIME,
    SHARED_NAMES,
    ReadOptions,
    normalise,
    outcome_columns,
)
from ulter.sources.source import connect, literal_path

# Lucene's numbers equal a numeric id only by chance, which is far rarer than this share of events.
CHANCE_MATCHES = 0.05
END_OF_TIME = 2**63 - 1
PART = 2**32  # a request's or an action's number is its part times this, plus its row there


class Join:
    """`parts` are the staged folders, each with the name of the file that it came from."""

    def __init__(
        self, parts: Sequence[tuple[str, Path]], options: ReadOptions, scratch: Path
    ) -> None:
        self.files = [name for name, _ in parts]
        self.options = options
        self.scratch = scratch
        self.aside: Counter[str] = Counter()
        self.database = connect(scratch)
        for table in ("requests", "shown", "actions"):
            self._set(f"{table}_files", [literal_path(folder / table) for _, folder in parts])
            self._run(f"""
                CREATE VIEW staged_{table} AS
                SELECT *, file_index::BIGINT AS part, file_row_number AS row_in_part,
                       part * {PART} + file_row_number AS number
                FROM read_parquet(getvariable('{table}_files'), hive_partitioning = false)""")

    def _run(self, query: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.database.execute(query, parameters).fetchall()

    def _set(self, name: str, value: Any) -> None:
        """Set a variable, so that no user's text is ever part of a query."""
        self._run(f"SET VARIABLE {name} = ?", value)

    def _set_by_part(self, name: str, by_file: dict[str, int], default: int) -> None:
        """Makes name(part) the value for that part's file."""
        self._set(name, [by_file.get(file, default) for file in self.files])
        self._run(f"CREATE OR REPLACE MACRO {name}(part) AS getvariable('{name}')[part + 1]")

    def _bases(self, lowest_by_part: str) -> dict[str, int]:
        """Each file's base, given a query for the lowest position in each part."""
        lows = [(self.files[part], position) for part, position in self._run(lowest_by_part)]
        return position_bases(lows, self.options.position_base)

    def action_names(self) -> Counter[str]:
        return Counter(
            dict(self._run("SELECT name, count(*) FROM staged_actions GROUP BY name ORDER BY name"))
        )

    def label_actions(self, sighting: str | None) -> None:
        """`sighting` is the action that says that a result was on the page."""
        names = list(self.action_names())
        for label, wanted in (
            ("click", self.options.click_actions),
            ("conversion", self.options.conversion_actions),
        ):
            wanted = [name for name in map(normalise, wanted) if name != sighting]
            self._set(label, [name for name in names if normalise(name) in wanted])
        self._set("seen", [name for name in names if normalise(name) == sighting])
        self._run("""
            CREATE VIEW labelled AS
            SELECT *, name IN getvariable('click')::VARCHAR[] AS click, name IN getvariable('seen')::VARCHAR[] AS seen,
                   name IN getvariable('conversion')::VARCHAR[] AS conversion
            FROM staged_actions""")

    def settle_requests(self, client: Client) -> None:
        """A view that has its id to itself, and knows its positions, is a showing. The others are put together."""
        self._set_by_part(
            "base",
            self._bases("SELECT part, min(position) FROM staged_shown WHERE numbered GROUP BY 1"),
            1,
        )
        self._run("""
            CREATE TABLE unsettled AS
            SELECT id FROM staged_requests WHERE id NOT NULL GROUP BY id
            HAVING count(*) > 1 OR bool_or(unplaced OR by_person);
            CREATE VIEW identified AS
            SELECT * REPLACE (
                skipped + shift AS skipped, list_transform(positions, lambda own: own + shift) AS positions)
            FROM (SELECT *, if(numbered, 1 - base(part), 0) AS shift FROM staged_requests WHERE id NOT NULL)""")
        self._put_views_together(client)
        self._run(f"""
            CREATE TABLE requests AS
            SELECT number, time, skipped, broken, size, 1 AS views, '' AS id_suffix
            FROM identified ANTI JOIN unsettled USING (id)
            UNION ALL SELECT * EXCLUDE (id) FROM gathered_showings;

            CREATE VIEW listed AS
            WITH own AS (
                SELECT part * {PART} + request AS view, row_in_part, doc,
                       if(numbered, 1 - base(part), 0) AS shift, position + shift AS position
                FROM staged_shown)
            SELECT coalesce(request, view) AS request, view, row_in_part, doc, shift,
                   coalesce(page_start, 0) AS page_start, position + coalesce(moved, 0) AS position
            FROM own ANTI JOIN gathered_overlaps USING (view, position) LEFT JOIN gathered_moves USING (view);
            CREATE VIEW shown AS FROM listed;

            -- With one request there is no doubt, whatever the clocks say.
            CREATE TABLE actions AS
            WITH alone AS (SELECT id, number FROM identified ANTI JOIN unsettled USING (id))
            SELECT a.* EXCLUDE (place, name), coalesce(alone.number, latest) AS latest
            FROM labelled a LEFT JOIN alone USING (id) LEFT JOIN gathered_targets t ON t.number = a.number""")
        # No click can find a request with no id, so as an impression it would only seem to have had none.
        for by_person, count in self._run(
            "SELECT by_person, count(*) FROM staged_requests WHERE id IS NULL GROUP BY 1"
        ):
            self.aside[reasons.NO_VISITOR if by_person else reasons.NO_ID] += count

    def _put_views_together(self, client: Client) -> None:
        """Makes a table gathered_NAME for each of `gather`'s."""
        events = self.scratch / "unsettled"
        self._run(
            f"""
            COPY (
                WITH events AS (
                    SELECT *, true AS is_view FROM identified SEMI JOIN unsettled USING (id)
                    UNION ALL BY NAME SELECT *, false AS is_view FROM labelled SEMI JOIN unsettled USING (id))
                SELECT {", ".join(Entry._fields[1:])} FROM events
                -- A person's events that have no time can only be in the order of their files.
                ORDER BY id, time, sequence, if(by_person AND time = {NO_TIME}, (part, place), NULL),
                         is_view DESC, about, skipped, number
            ) TO ? (FORMAT parquet)""",
            str(events),
        )
        self.aside.update(gather(events, client, self.scratch))
        for name in TABLES:
            self._run(
                f"CREATE TABLE gathered_{name} AS FROM read_parquet(?, hive_partitioning = false)",
                literal_path(self.scratch / name),
            )

    def match(self) -> None:
        """Find every position at which each action's result was shown."""
        self._run("""
            CREATE OR REPLACE TABLE matches AS
            WITH asked AS (
                SELECT a.number AS action, part, doc, ordinal, click, latest AS request, skipped
                FROM actions a JOIN requests r ON r.number = latest)
            SELECT asked.* EXCLUDE (doc), position FROM shown JOIN asked USING (request, doc)""")

    def drop_lucene_numbers(self, has_features: bool, name: str) -> None:
        """Without `object_id_field`, OpenSearch's plugin logs Lucene's own numbers as hits, which name no result."""
        if self._run(
            "SELECT 1 FROM shown WHERE NOT regexp_full_match(coalesce(doc, ''), '[0-9]+') LIMIT 1"
        ):
            return
        self.match()
        ((named, events, sightings),) = self._run("""
            SELECT (SELECT count(DISTINCT action) FROM matches), count(*), (SELECT count(*) FROM actions WHERE seen)
            FROM actions JOIN requests r ON r.number = latest WHERE doc NOT NULL AND size > 0""")
        if not events or named > CHANCE_MATCHES * events:
            return
        if has_features or not sightings:
            raise DataError(
                f"{name}: {named:,} of {events:,} events name one of their query's hits, which look like Lucene's "
                "own numbers. Send object_id_field with each search, so that the plugin logs your ids."
            )
        self._run("""
            UPDATE requests SET size = 0;
            CREATE OR REPLACE VIEW listed AS
            SELECT request, request AS view, row_in_part, doc, 0 AS shift, 0 AS page_start, position
            FROM staged_shown LIMIT 0""")

    def rebuild_lists(self) -> None:
        """A request without a list showed what its sightings say. Their ordinals may count within the page."""
        self._run("""
            CREATE VIEW sightings AS FROM actions WHERE seen AND doc NOT NULL AND ordinal >= 0;
            CREATE TABLE orphans AS
            SELECT latest AS request, part, doc, ordinal, skipped
            FROM sightings JOIN (FROM requests WHERE size = 0) r ON r.number = latest""")
        needed = {self.files[part] for (part,) in self._run("SELECT DISTINCT part FROM orphans")}
        self._set_by_part("is_needed", dict.fromkeys(needed, 1), 0)
        lowest = "SELECT part, min(ordinal) FROM sightings WHERE is_needed(part) = 1 GROUP BY 1"
        self._set_by_part("sighting_base", self._bases(lowest), 1)
        self._run("""
            CREATE TABLE rebuilt AS
            WITH counted AS (SELECT *, ordinal + 1 - sighting_base(part) AS place FROM orphans),
            tops AS (SELECT request, min(place) AS top FROM counted GROUP BY request)
            SELECT request, place + if(top <= skipped, skipped, 0) AS position,
                   min(doc) AS doc, min(doc) <> max(doc) AS clash
            FROM counted JOIN tops USING (request) GROUP BY 1, 2;

            UPDATE requests SET size = own.size, broken = broken OR own.clash
            FROM (SELECT request, count(*) AS size, bool_or(clash) AS clash FROM rebuilt GROUP BY request) own
            WHERE number = own.request;
            CREATE OR REPLACE VIEW shown AS
            FROM listed UNION ALL SELECT request, request, NULL, doc, 0, 0, position FROM rebuilt""")

    def _find_ordinal_bases(self) -> None:
        """Whether each file's ordinals count from 0 or from 1, going by the results that were shown once."""
        lead_of_zero: Counter[str] = Counter()
        for part, lead in self._run("""
            WITH once AS (
                SELECT action AS number, min(position) AS position FROM matches GROUP BY 1 HAVING count(*) = 1)
            SELECT part, count(*) FILTER (ordinal = 0 OR position = ordinal + 1) - count(*) FILTER (position = ordinal)
            FROM actions LEFT JOIN once USING (number) WHERE latest NOT NULL GROUP BY part"""):
            lead_of_zero[self.files[part]] += lead
        declared = {file: declared_base(file, self.options.position_base) for file in lead_of_zero}
        bases = {
            file: int(lead_of_zero[file] <= 0) if base is None else base
            for file, base in declared.items()
        }
        self._set_by_part("ordinal_base", bases, 1)

    def place_actions(self) -> None:
        """An action counts once, though its result may have been shown several times.

        It counts at the position that its ordinal names; else where the result was clicked; else at the first.
        An ordinal counts across pages or within its own, and a file may hold some of either base.
        """
        self._find_ordinal_bases()
        self._run("""
            CREATE TABLE named AS
            WITH readings AS (
                SELECT *, ordinal + 1 - ordinal_base(part) AS usual, ordinal + ordinal_base(part) AS other,
                       CASE position WHEN usual THEN 1 WHEN other THEN 2
                                     WHEN usual + skipped THEN 3 WHEN other + skipped THEN 4 END AS doubt
                FROM matches)
            SELECT action, request, position, click FROM readings WHERE doubt NOT NULL
            QUALIFY row_number() OVER (PARTITION BY action ORDER BY doubt) = 1;

            CREATE TABLE placed AS
            WITH clicked AS (SELECT DISTINCT request, position, true AS was_clicked FROM named WHERE click)
            SELECT action, request, position FROM named
            UNION ALL SELECT action, request, position
            FROM (FROM matches WHERE ordinal IS NULL) LEFT JOIN clicked USING (request, position)
            QUALIFY row_number() OVER (PARTITION BY action ORDER BY was_clicked NULLS LAST, position) = 1""")

    def credit_conversions(self) -> None:
        """A conversion goes to its person's latest click on that result, unless it names a request that has one.

        The person is known by their user id or by their browser's, so that signing in to pay loses nothing.
        """
        unmapped = [
            str(theirs).lower()
            for theirs, ours in self.options.values.get("user_id", {}).items()
            if not ours
        ]
        self._set("unknown_users", ["", *SHARED_NAMES, *unmapped])
        self._run(f"""
            CREATE TABLE credited AS
            WITH located AS (
                SELECT a.number, a.time, a.sequence, doc, click, conversion, a.by_person, request, position,
                       unnest([a.user, a.visitor, r.user, r.visitor]) AS person
                FROM actions a LEFT JOIN placed ON action = a.number LEFT JOIN staged_requests r ON r.number = latest
                WHERE (click OR conversion) AND doc IN (SELECT doc FROM actions WHERE conversion)),
            known AS (FROM located WHERE lower(person) NOT IN getvariable('unknown_users')),
            clicks AS (
                FROM known WHERE click AND position NOT NULL
                QUALIFY row_number() OVER (PARTITION BY person, doc, time ORDER BY sequence DESC, number DESC) = 1),
            settled AS (
                SELECT number FROM (FROM located WHERE NOT by_person)
                SEMI JOIN (FROM located WHERE click) USING (request, position)),
            -- A conversion with no time is taken to come after every click.
            sought AS (
                SELECT *, if(time = {NO_TIME}, {END_OF_TIME}, time) AS until
                FROM known ANTI JOIN settled USING (number) WHERE conversion AND NOT click)
            SELECT s.number AS action, c.request, c.position
            FROM sought s ASOF JOIN clicks c ON s.person = c.person AND s.doc = c.doc AND s.until >= c.time
            WHERE c.time = {NO_TIME} OR s.time::HUGEINT - c.time <= {CREDIT_DAYS * DAY}
            QUALIFY row_number() OVER (PARTITION BY s.number ORDER BY c.time DESC, c.number) = 1;

            DELETE FROM placed WHERE action IN (SELECT action FROM credited);
            INSERT INTO placed FROM credited""")

    def account(self) -> None:
        """Settle what becomes of each action. Only values in the commonest currency are kept: no rates are known."""
        commonest = self._run("""
            SELECT currency FROM actions SEMI JOIN placed ON action = number
            WHERE conversion AND value NOT NULL AND currency NOT NULL
            GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1""")
        self._set("currency", commonest[0][0] if commonest else "")
        self._run(f"""
            CREATE TABLE fates AS
            WITH valued AS (
                SELECT *, coalesce(value NOT NULL AND currency <> getvariable('currency'), false) AS is_foreign
                FROM actions)
            SELECT request, position, click, conversion, seen, count(*) AS events,
                   min(nullif(a.time, {NO_TIME})) AS first_time,
                   max(value) FILTER (NOT is_foreign) AS value, bool_and(is_foreign) AS lost_value,
                   CASE WHEN NOT (click OR conversion OR seen) THEN '{reasons.OTHER}'
                        WHEN position NOT NULL THEN if(broken, '{reasons.CONTRADICTORY}', NULL)
                        WHEN conversion AND (a.id IS NULL OR by_person) THEN '{reasons.OUTSIDE_SEARCH}'
                        WHEN by_person AND a.id IS NULL THEN '{reasons.NO_VISITOR}'
                        WHEN latest IS NULL THEN '{reasons.NO_REQUEST}'
                        WHEN broken THEN '{reasons.CONTRADICTORY}'
                        ELSE '{reasons.NOT_SHOWN}' END AS reason
            FROM valued a LEFT JOIN placed ON action = a.number
            LEFT JOIN requests r ON r.number = coalesce(request, latest)
            GROUP BY ALL""")
        for reason, events, distinct in self._run(
            "SELECT reason, sum(events), count(*) FROM fates GROUP BY 1"
        ):
            self.aside[reason or reasons.REPEATED] += events if reason else events - distinct
        ((lost_values,),) = self._run(
            "SELECT count(*) FROM fates WHERE conversion AND lost_value AND reason IS NULL"
        )
        self.aside[reasons.OTHER_CURRENCY] += lost_values
        for broken, count in self._run(
            "SELECT broken, sum(views) FROM requests WHERE broken OR size = 0 GROUP BY 1"
        ):
            self.aside[reasons.CONTRADICTORY if broken else reasons.NO_RESULTS] += count

    def outcomes(self) -> list[str]:
        """The columns that the events give."""
        ((conversions, values),) = self._run(
            "SELECT count(*), count(value) FROM fates WHERE conversion AND reason IS NULL"
        )
        return outcome_columns(conversions > 0, values > 0)

    def write_rows(self, path: Path) -> dict[int, int]:
        """Write a row for each result shown. Returns, for each part that has any, a hash of its rows."""
        self._run(
            f"""
            COPY (
                WITH marks AS (
                    SELECT request, position, bool_or(click) AS click, bool_or(conversion) AS conversion,
                           max(value) FILTER (conversion) AS conversion_value,
                           min(first_time) FILTER (click) AS click_time,
                           min(first_time) FILTER (conversion) AS conversion_time
                    FROM fates WHERE reason IS NULL AND (click OR conversion) GROUP BY ALL),
                kept AS (SELECT number AS request, id_suffix, time FROM requests WHERE NOT broken)
                SELECT view // {PART} AS part, view % {PART} AS request, row_in_part, id_suffix, time, position,
                       shift, page_start,
                       if(row_in_part IS NULL, doc, NULL) AS rebuilt_doc,
                       coalesce(click, false) AS click, coalesce(conversion, false) AS conversion, conversion_value,
                       click_time, conversion_time
                FROM shown JOIN kept USING (request) LEFT JOIN marks USING (request, position)
            ) TO ? (FORMAT parquet)""",
            str(path),
        )
        hashes = """
            SELECT part, sum(hash(
                request, row_in_part, id_suffix, time, position, shift, page_start, rebuilt_doc,
                click, conversion, conversion_value, click_time, conversion_time))
            FROM read_parquet(?, hive_partitioning = false) GROUP BY part"""
        return dict(self._run(hashes, literal_path(path)))
