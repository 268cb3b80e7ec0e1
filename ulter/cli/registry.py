"""Commands that read the registry, move the champion, and score with it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ulter.cli.console import JsonFlag, Session, command, table
from ulter.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

    from ulter.ops.registry.registry import Registry

app = typer.Typer()
Why = Annotated[str, typer.Option(help="The reason, for the history.")]
RECENT = 10


@contextmanager
def registry_of(session: Session) -> Iterator["Registry"]:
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

    if not (sources := sources_of(session.locate(file), "rows")):
        raise DataError(f"{file} holds 0 files.")
    options, categorical = session.settings.read_options(), getattr(model, "categorical", None)
    batches = (
        batch
        for source in sources
        for batch in rows_to_score(source, model.features, categorical, options)
    )
    ids, features = (pd.concat(parts, ignore_index=True) for parts in zip(*batches, strict=True))
    return ids, features.assign(**ids)


@app.command()
def status(context: typer.Context, as_json: JsonFlag = False) -> None:
    """The champion, its data version, and recent decisions."""
    with command(context, as_json) as session, registry_of(session) as registry:
        from ulter.ops.registry.registry import NOT_PROMOTED

        moves, versions, champion = registry.history(), registry.versions(), registry.champion()
        tags = next((version.tags for version in versions if version.number == champion), {})
        decisions = [
            {
                "version": version.number,
                "created": version.created,
                "decision": version.decision,
            }
            | {name: version.tags.get(name, "") for name in ("learner", "outcome", "lift")}
            for version in versions[:RECENT]
        ]
        history = [vars(move) for move in moves]
        lines = ["There is no champion yet."]
        if champion:
            lines = [
                f"The champion is version {champion} of {registry.name}: {tags.get('learner')}, from data "
                f"{tags.get('data_version')}, for reranking the top {tags.get('rerank_depth')}."
            ]
        lines += ["", *table(decisions)] if decisions else []
        lines += [""] + [
            f"{move.when}  {move.action} {move.before or 'none'} -> {move.after or 'none'}, by {move.who}: {move.why}"
            for move in moves[-RECENT:]
        ]
        session.show(
            {
                "champion": champion,
                "data_version": tags.get("data_version"),
                # As in a run's `status`, programs know this as "kept": the champion was.
                "decisions": [
                    row | {"decision": "kept"} if row["decision"] == NOT_PROMOTED else row
                    for row in decisions
                ],
                "history": history,
            },
            lines,
        )


@app.command()
def promote(
    context: typer.Context, version: int, why: Why = "Promoted by hand.", as_json: JsonFlag = False
) -> None:
    """Make a version the champion, whatever the gate said."""
    with command(context, as_json) as session, registry_of(session) as registry:
        move = registry.promote(version, why)
        session.show(
            {"champion": version, "changed": bool(move)},
            [f"Version {version} is {'now' if move else 'already'} the champion."],
        )


@app.command()
def rollback(
    context: typer.Context, why: Why = "Rolled back by hand.", as_json: JsonFlag = False
) -> None:
    """Go back to the previous champion."""
    with command(context, as_json) as session, registry_of(session) as registry:
        move = registry.rollback(why)
        session.show(
            {"champion": move.after, "previous": move.before},
            [f"Version {move.after} is the champion again, in place of {move.before}."],
        )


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
        ids, rows = rows_for(session, model := registry.model(chosen), file)
        scores = model.predict(rows)
        found = {"version": chosen.number, "scores": scores.tolist(), "ids": ids.to_dict("list")}
        session.show_csv(found, as_csv(ids.assign(score=scores), all_as_text=spreadsheet))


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
        fields = dict(pair.partition("=")[::2] for pair in field or ())
        files = bundle(
            registry.ranker(chosen, "exported"), to, name=name, depth=chosen.depth, fields=fields
        )
        folder = out or registry.workspace.own_path(f"exports/{name}-{to.lower()}")
        for file, content in files.items():
            if not isinstance(content, bytes):
                content = json.dumps(content, allow_nan=False, separators=(",", ":")) + "\n"
            write_atomically(folder / file, content)
        paths = [str(folder / file) for file in files]
        notes = [
            "request.json is for an index with one shard, and sharded.json for one with more."
        ] * ("request.json" in files)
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
        bool, typer.Option("--record", help="Log pages and feedback into data/clicks/.")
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
            state = (
                f"Version {version} reranks the top {depth}"
                if version
                else "With no champion, the order stays"
            )
            session.show(
                {
                    "address": address,
                    "url": f"{address}/invocations",
                    "version": version,
                    "rerank_depth": depth,
                },
                [f"{state} at {address}/rerank. See {address}/docs."],
            )

        run_service(session.workspace, host, port, watch, record, workers, announce)
