"""Commands that read the registry, move the champion, and score with it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ulter.cli.console import JsonFlag, Session, command, table
from ulter.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

    from ulter.live.status import WrittenStatus
    from ulter.ops.registry.registry import Registry, Version

app = typer.Typer()
Why = Annotated[str, typer.Option(help="The reason, for the history.")]
RECENT = 10


@contextmanager
def registry_of(session: Session) -> Iterator["Registry"]:
    """The workspace's registry. A store that does not answer meanwhile gives a plain error."""
    workspace = session.workspace
    from ulter.ops.registry import store
    from ulter.ops.registry.registry import Registry

    with store.reaching():
        yield Registry(workspace)


def rows_for(session: Session, model: Any, file: Path) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """A file's ids, and the frame that the model takes. It is read whole, since a list may span batches."""
    import pandas as pd

    from ulter.sources.scoring_input import rows_to_score
    from ulter.sources.tables.batches import sources_of

    sources = sources_of(session.locate(file), "rows")
    if not sources:
        raise DataError(f"{file} holds 0 files.")
    options = session.settings.read_options()
    categorical = model.categorical
    id_batches = []
    feature_batches = []
    for source in sources:
        for ids, features in rows_to_score(source, model.features, categorical, options):
            id_batches.append(ids)
            feature_batches.append(features)
    ids = pd.concat(id_batches, ignore_index=True)
    features = pd.concat(feature_batches, ignore_index=True)
    return ids, features.assign(**ids)


@app.command()
def status(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Any alert, the champion, its live lift, and recent decisions."""
    with command(context, as_json) as session, registry_of(session) as registry:
        from ulter.ops.live_status import status_and_store_alerts
        from ulter.ops.registry.registry import NOT_PROMOTED

        moves = registry.history()
        versions = registry.versions()
        champion = registry.champion()
        tags_by_version = {version.number: version.tags for version in versions}
        tags = tags_by_version.get(champion, {}) if champion else {}
        decisions = [_decision_row(version) for version in versions[:RECENT]]

        live, store_alerts = status_and_store_alerts(registry.workspace)
        alarms, figures = _live_lines(live)
        alarms = [*store_alerts, *alarms]

        lines = ["There is no champion now." if moves else "There is no champion yet."]
        if champion:
            lines = [
                f"The champion is version {champion} of {registry.name}: {tags.get('learner')}, from data "
                f"{tags.get('data_version')}, for reranking the top {tags.get('rerank_depth')}."
            ]
        lines = [*alarms, *lines, *figures]
        if decisions:
            lines += ["", *table(decisions)]
        lines.append("")
        for move in moves[-RECENT:]:
            change = f"{move.before or 'none'} -> {move.after or 'none'}"
            lines.append(f"{move.when}  {move.action} {change}, by {move.who}: {move.why}")

        # In JSON, as in a run's `status`, the word is "kept": the champion was kept.
        for row in decisions:
            if row["decision"] == NOT_PROMOTED:
                row["decision"] = "kept"
        found = {
            "champion": champion,
            "data_version": tags.get("data_version"),
            "decisions": decisions,
            "history": [vars(move) for move in moves],
            "live": live,
            "lift": live["lift"] if live else {},
            "alerts": alarms,
        }
        session.show(found, lines)


def _live_lines(live: "WrittenStatus | None") -> tuple[list[str], list[str]]:
    """What comes before the champion's line, and what comes after it."""
    if live is None:
        return [], []
    from ulter.report.live import if_stopped, live_words

    words = live_words(live)
    return [*if_stopped(live, datetime.now(UTC)), *words.alarms], ["", *words.figures]


def _decision_row(version: "Version") -> dict[str, object]:
    return {
        "version": version.number,
        "created": version.created,
        "decision": version.decision,
        "learner": version.tags.get("learner", ""),
        "outcome": version.tags.get("outcome", ""),
        "lift": version.tags.get("lift", ""),
    }


@app.command()
def promote(
    context: typer.Context, version: int, why: Why = "Promoted by hand.", as_json: JsonFlag = False
) -> None:
    """Make a version the champion, whatever the gate said."""
    with command(context, as_json) as session, registry_of(session) as registry:
        move = registry.promote(version, why)
        champion = move.after if move else registry.champion()
        lines = [f"Version {champion} is {'now' if move else 'already'} the champion."]
        if champion != version:
            lines.append(f"It is a copy of version {version} that allows the features-only form.")
        session.show({"champion": champion, "changed": bool(move)}, lines)


@app.command()
def rollback(
    context: typer.Context, why: Why = "Rolled back by hand.", as_json: JsonFlag = False
) -> None:
    """Go back to the previous champion, or from the first one to the first stage's order."""
    with command(context, as_json) as session, registry_of(session) as registry:
        move = registry.rollback(why)
        line = f"Version {move.after} is the champion again, in place of {move.before or 'none'}."
        if move.after is None:
            line = (
                "There is no champion now, so pages keep the first stage's order. "
                f"`ulter promote {move.before}` undoes this."
            )
        session.show({"champion": move.after, "previous": move.before}, [line])


@app.command()
def score(
    context: typer.Context,
    file: Path,
    version: Annotated[int | None, typer.Option(help="Another version than the champion.")] = None,
    spreadsheet: Annotated[
        bool, typer.Option("--spreadsheet", help="Mark every id as text, with an apostrophe.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """The champion's score for each row, as CSV."""
    with command(context, as_json) as session, registry_of(session) as registry:
        from ulter.export.spreadsheet import as_csv

        chosen = registry.version(version)
        model = registry.model(chosen)
        ids, rows = rows_for(session, model, file)
        scores = model.predict(rows)
        if session.as_json:
            found = {"scores": scores.tolist(), "ids": ids.to_dict("list")}
            session.show({"version": chosen.number} | found, [])
        else:
            session.show_csv(as_csv(ids.assign(score=scores), all_as_text=spreadsheet))


@app.command()
def export(
    context: typer.Context,
    to: Annotated[
        str,
        typer.Option(metavar="ENGINE", help="solr, elasticsearch, opensearch, painless or onnx."),
    ],
    version: Annotated[int | None, typer.Argument(help="The champion by default.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder; under exports/ by default.")] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(metavar="FEATURE=FIELD", help="The field that holds a feature, or _score."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model as a search engine loads it, with samples to check the deployment."""
    with command(context, as_json) as session, registry_of(session) as registry:
        import json

        from ulter.export.bundle import bundle
        from ulter.ops.files import write_atomically

        chosen = registry.version(version)
        name = f"{registry.name}-v{chosen.number}"
        fields = {}
        for pair in field or ():
            feature, _, engine_field = pair.partition("=")
            fields[feature] = engine_field
        ranker = registry.ranker(chosen, "exported")
        files = bundle(ranker, to, name=name, depth=chosen.depth, fields=fields)
        folder = out or registry.workspace.own_path(f"exports/{name}-{to.lower()}")
        for file, content in files.items():
            if not isinstance(content, bytes):
                content = json.dumps(content, allow_nan=False, separators=(",", ":")) + "\n"
            write_atomically(folder / file, content)
        paths = [str(folder / file) for file in files]
        notes = []
        if "request.json" in files:
            notes.append(
                "request.json is for an index with one shard, and sharded.json for one with more."
            )
        if "wrapper.json" in files:
            notes.append(
                f"In SolrCloud, put model.json in the configset as {name}.json, and upload wrapper.json."
            )
        session.show(
            {"version": chosen.number, "rerank_depth": chosen.depth, "files": paths},
            [f"Version {chosen.number}, to rerank the top {chosen.depth}:", *paths, *notes],
        )


@app.command()
def ui(context: typer.Context, port: int = 5000, as_json: JsonFlag = False) -> None:
    """Open MLflow on the workspace's store, on loopback."""
    with command(context, as_json) as session, suppress(KeyboardInterrupt):
        from ulter.ops.processes.servers import run_ui

        def announce(url: str, runs: str) -> None:
            session.show({"url": url, "runs": runs}, [f"The runs are at {runs}"])

        run_ui(session.workspace, port, announce)


@app.command()
def serve(
    context: typer.Context,
    host: str = "127.0.0.1",
    port: int = 5001,
    watch: Annotated[
        float, typer.Option(min=0, help="Seconds between looks for a new champion; 0 never looks.")
    ] = 5,
    record: Annotated[
        bool,
        typer.Option("--record", help="Log pages and feedback into data/clicks/, or ULTER_STREAM."),
    ] = False,
    workers: Annotated[
        int, typer.Option(min=1, help="Processes that answer; one for each core is plenty.")
    ] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Rerank with the champion over HTTP, and follow it as it changes."""
    with command(context, as_json) as session, suppress(KeyboardInterrupt):
        from ulter.service.supervisor import run_service

        def announce(address: str, version: int | None, depth: int | None) -> None:
            state = "With no champion, the order stays"
            if version:
                state = f"Version {version} reranks the top {depth}"
            found = {
                "address": address,
                "url": f"{address}/invocations",
                "version": version,
                "rerank_depth": depth,
            }
            session.show(found, [f"{state} at {address}/rerank. See {address}/docs."])

        run_service(session.workspace, host, port, watch, record, workers, announce)
