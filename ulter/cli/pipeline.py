"""Commands that make a workspace and run the pipeline in it."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ulter.cli.console import JsonFlag, command, table
from ulter.errors import SettingsError

app = typer.Typer()


@app.command()
def init(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path(),
    sample: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Propose settings for this log.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="Of that log, such as cp1252 or utf-16.")] = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """Make a workspace."""
    with command(context, as_json) as session:
        from ulter.ops.data.proposal import propose
        from ulter.ops.workspace import SERVING_SETTINGS, SETTINGS_TEMPLATE, Workspace

        settings, missing = propose(sample, encoding) if sample else (SETTINGS_TEMPLATE, [])
        if sample:
            settings += f"\n{SERVING_SETTINGS}"
        existing = session.folder / folder / "ulter.toml"
        if sample and existing.exists():
            if existing.read_text(encoding="utf-8") != SETTINGS_TEMPLATE:
                raise SettingsError(
                    f"{existing} exists, and is not overwritten. Move it, or choose another folder."
                )
            existing.unlink()
        root = Workspace.create(session.folder / folder, settings).root
        advice = " Check the proposed settings in ulter.toml." if sample else ""
        lines = [f"{root} is a workspace.{advice}"]
        lines += [f"Missing: {note}" for note in missing]
        lines.append(
            "Put the click log in data/clicks/ and feature tables in data/features/, then `ulter run` there."
        )
        session.show({"workspace": str(root), "missing": missing}, lines)


@app.command()
def run(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Version, validate, calibrate, train, judge, register, and promote if better."""
    with command(context, as_json) as session:
        workspace = session.workspace
        _ = workspace.settings  # a mistake there should not wait for a server to start
        from ulter.flows import launch
        from ulter.report.summary import as_lines

        result = launch.run(workspace)
        session.show(result.to_dict(), ["", *as_lines(result)])


@app.command()
def judge(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="An MLflow model's URI or folder. Loading it runs its code.")
    ],
    trained_until: Annotated[
        str, typer.Option(metavar="TIME", help="The last moment that it learnt from.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Register a model made outside ulter, judge it, and promote it if better."""
    with command(context, as_json) as session:
        from ulter.evaluation.fairness import as_moment

        workspace = session.workspace
        # A mistake in either should not wait for a server to start.
        _ = workspace.settings
        as_moment(trained_until)
        from ulter.flows import launch
        from ulter.report.summary import as_lines

        folder = session.locate(Path(model))
        address = str(folder.resolve()) if folder.exists() else model
        result = launch.run(workspace, address, trained_until)
        session.show(result.to_dict(), ["", *as_lines(result)])


@app.command()
def demo(
    context: typer.Context,
    live: Annotated[
        bool,
        typer.Option(
            "--live", help="Serve a simulated site for some days instead. Nothing is written."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a seeded sample log, and run the pipeline on it."""
    if live:
        _live_demo(context, as_json)
        return
    with command(context, as_json) as session:
        from ulter.flows import launch
        from ulter.ops.demo import compare_with_truth, prepare
        from ulter.report.summary import as_lines

        workspace = prepare(session.folder)
        result = launch.run(workspace)
        truth = compare_with_truth(workspace, result.version)
        curve = [asdict(point) for point in truth.curve]
        quality = [{"ranker": name, "NDCG@10": value} for name, value in truth.true_ndcg.items()]
        lines = [
            "",
            *as_lines(result),
            "\nThe demo's clicks are simulated, so the truth is known. How often each position is seen:",
            *table(curve),
            "\nTrue NDCG@10 on unseen queries:",
            *table(quality),
        ]
        session.show(result.to_dict() | asdict(truth), lines)


def _live_demo(context: typer.Context, as_json: bool) -> None:
    with command(context, as_json) as session:
        from ulter.cli import live_demo

        if as_json:
            session.show({"days": list(live_demo.days())}, [])
            return
        session.show(
            {}, ['A simulated site with 30 candidates and 10 shown, served with design = "auto":']
        )
        for day in live_demo.days():
            session.show({}, [live_demo.in_words(day)])


@app.command()
def schedule(
    context: typer.Context,
    cron: Annotated[str, typer.Option(help='When to run, such as "0 3 * * *".')],
    timezone: str = "UTC",
    port: Annotated[
        int,
        typer.Option(
            help="For Prefect's server and UI, if ulter starts them; any free one by default."
        ),
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Retrain on a schedule, as a Prefect deployment, until stopped."""
    with command(context, as_json) as session, suppress(KeyboardInterrupt):
        from ulter.environment import redact
        from ulter.flows.schedule import serve_on_schedule

        def announce(url: str) -> None:
            lines = [
                f"Retraining at {cron} ({timezone}). Follow the runs at {url.removesuffix('/api')}. Ctrl-C stops."
            ]
            session.show({"cron": cron, "prefect_api_url": redact(url)}, lines)

        serve_on_schedule(session.workspace, cron, timezone, port, announce)


@app.command()
def reproduce(context: typer.Context, version: int, as_json: JsonFlag = False) -> None:
    """Rebuild a version from its recorded data and settings, and confirm its scores."""
    with command(context, as_json) as session:
        from ulter.ops.registry import reproduction, store

        with store.reaching():
            found = reproduction.reproduce(session.workspace, version)
        outcome = "is reproduced" if found.reproduced else "is NOT reproduced"
        lines = [
            f"Version {version} {outcome} from data {found.data_version}: over {found.rows:,} results, "
            f"scores differ by at most {found.largest_difference:.1g}."
        ]
        if found.note:
            lines.append(found.note)
        session.show(vars(found), lines)
        if not found.reproduced:
            raise typer.Exit(1)
