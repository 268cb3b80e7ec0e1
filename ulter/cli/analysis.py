"""Commands that need no pipeline: measure a curve, plan a design, simulate, and judge a live test."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ulter.cli.console import JsonFlag, Session, command, table
from ulter.cli.registry import registry_of
from ulter.errors import DataError

if TYPE_CHECKING:
    from ulter.config import Settings
    from ulter.logs.log import ClickLog

app = typer.Typer()
Files = Annotated[list[Path] | None, typer.Argument(help="Click logs; the workspace's by default.")]
Format = Annotated[
    str | None, typer.Option("--format", help="The kind of log, if not the one in the settings.")
]


def read_clicks(session: Session, files: list[Path] | None, settings: "Settings") -> "ClickLog":
    """The log in the files that the user has named, or else the workspace's own."""
    from ulter.logs.read import read_files
    from ulter.sources.log_format import Tables
    from ulter.sources.tables.batches import sources_of

    with session.steady_data():
        if files:
            clicks = sources_of([session.locate(file) for file in files], "clicks")
            features = []
        else:
            clicks = session.workspace.sources("clicks")
            features = session.workspace.sources("features")
        return read_files(Tables(clicks, features, settings.read_options()))


@app.command()
def calibrate(
    context: typer.Context,
    files: Files = None,
    method: Annotated[
        str | None, typer.Option(help="auto, randomized, harvest, em or guess.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="A layout column, such as device.")] = None,
    log_format: Format = None,
    as_json: JsonFlag = False,
) -> None:
    """The bias curve alone, with no server and no features."""
    with command(context, as_json) as session:
        from ulter.studies import measure_bias

        settings = session.settings.overridden(format=log_format, bias={"method": method, "by": by})
        log = read_clicks(session, files, settings)
        bias = measure_bias(log, settings)
        curve = bias.to_frame().to_dict("records")
        findings = [asdict(finding) | {"level": finding.level} for finding in bias.findings]
        found = {
            "method": bias.method,
            "reason": bias.reason,
            "trust": bias.trust,
            "curve": curve,
            "findings": findings,
            "accounting": asdict(log.accounting),
        }
        lines = [f"{log.accounting}.", bias.reason, f"Trust bias: {bias.trust}."]
        lines += ["", *table(curve), ""]
        lines += [f"{finding.level:7}{finding}" for finding in bias.findings]
        session.show(found, lines)


@app.command()
def plan(
    context: typer.Context,
    files: Files = None,
    precision: Annotated[
        float, typer.Option(help="The relative error wanted for the curve.")
    ] = 0.05,
    days: Annotated[float, typer.Option(help="How long it may take.")] = 14,
    share: Annotated[
        float | None, typer.Option(help="Fix the share of traffic instead of the days.")
    ] = None,
    depth: Annotated[int, typer.Option(help="How many positions to measure.")] = 10,
    daily: Annotated[
        float | None, typer.Option(min=1, help="Impressions a day, if not the log's own.")
    ] = None,
    log_format: Format = None,
    as_json: JsonFlag = False,
) -> None:
    """Size an intervention: the traffic, the days and the clicks that each design costs."""
    with command(context, as_json) as session:
        from ulter.bias import planner

        log = read_clicks(session, files, session.settings.overridden(format=log_format))
        found = planner.plan(
            log, precision, depth=depth, days=days, share=share, daily_impressions=daily
        )
        designs = found.table.to_dict("records")
        rows = [
            {
                "design": row["design"],
                "impressions": f"{row['impressions']:,}",
                "share of traffic": f"{row['share']:.2%}",
                "days": f"{row['days']:.1f}",
                "clicks lost": f"{row['clicks_lost']:,.0f} ({row['clicks_lost_share']:.2%} of all)",
            }
            for row in designs
        ]
        lines = [found.basis, "", *table(rows)]
        session.show({"basis": found.basis, "designs": designs}, lines)


@app.command()
def simulate(
    context: typer.Context,
    letor: Annotated[
        list[Path] | None, typer.Argument(help="LETOR files; synthetic features by default.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Where clicks/ and features/ go; the workspace's data/ by default."),
    ] = None,
    impressions: int = 20_000,
    design: Annotated[str, typer.Option(help="swap, adjacent, shuffle, explore or none.")] = "swap",
    share: Annotated[float, typer.Option(help="Of traffic, for that design.")] = 0.1,
    eta: Annotated[float, typer.Option(help="Examination is (1/position)^eta.")] = 1.0,
    noise: Annotated[
        float, typer.Option(help="The chance of a click on an irrelevant result.")
    ] = 0.1,
    trust: Annotated[bool, typer.Option(help="Add trust bias.")] = False,
    cascade: Annotated[float, typer.Option(help="The chance of leaving after a click.")] = 0.0,
    conversion: Annotated[float, typer.Option(help="The chance that a good click converts.")] = 0.0,
    cutoff: Annotated[int | None, typer.Option(min=1, help="How many results are shown.")] = None,
    rankers: Annotated[int, typer.Option(min=1, help="How many rankers share the traffic.")] = 1,
    start: Annotated[str, typer.Option(help="The first of the log's ten days.")] = "2026-01-01",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Simulate clicks over synthetic features, or over LETOR files."""
    with command(context, as_json) as session:
        import numpy as np

        from ulter import simulation
        from ulter.export.spreadsheet import as_csv
        from ulter.ops.files import write_atomically
        from ulter.sources.letor import read_letor

        folder = out or session.workspace.own_path("data")
        if letor:
            paths = [session.locate(file) for file in letor]
            corpus = read_letor(paths, encoding=session.settings.encoding)
        else:
            corpus = simulation.synthetic_corpus(results=2 * cutoff if cutoff else 10)
        features = np.nan_to_num(corpus.features)
        scores = {}
        for number in range(rankers):
            weights = simulation.weak_ranker(corpus, seed=number)
            scores[f"ranker{number + 1}"] = features @ weights
        users = simulation.Users(
            eta=eta, noise=noise, trust=trust, cascade=cascade, conversion=conversion
        )
        clicks = simulation.simulate(
            corpus,
            impressions,
            users=users,
            rankers=scores,
            designs={design: share},
            cutoff=cutoff,
            start=start,
            prefix=f"{start}-{seed}-",
            seed=seed,
        )
        files = {
            folder / "clicks" / f"simulated-{start}-{seed}.csv": as_csv(clicks),
            folder / "features" / "simulated.csv": as_csv(corpus.frame()),
        }
        for path, text in files.items():
            if path.exists() and path.read_bytes() != text.encode():
                raise DataError(
                    f"{path} exists and holds something else. Choose another --out or --seed."
                )
        for path, text in files.items():
            write_atomically(path, text)
        count = int(clicks["click"].sum())
        names = [str(path) for path in files]
        headline = f"{count:,} simulated clicks in {len(clicks):,} rows:"
        session.show({"files": names, "rows": len(clicks), "clicks": count}, [headline, *names])


@app.command()
def online(
    context: typer.Context,
    files: Files = None,
    version: Annotated[
        int | None,
        typer.Option(help="The version that was the challenger; the result is attached to it."),
    ] = None,
    split: Annotated[
        float, typer.Option(help="The share of an A/B test that was meant for the challenger.")
    ] = 0.5,
    as_json: JsonFlag = False,
) -> None:
    """Judge an interleaving or A/B test."""
    with command(context, as_json) as session:
        from ulter.evaluation.online import judge_online

        settings = session.settings
        with session.steady_data():
            named = [session.locate(file) for file in files or ()]
            result = judge_online(
                named or session.workspace.sources("clicks"),
                split=split,
                version=version,
                label=settings.train.label,
                conversion_weight=settings.train.conversion_weight,
                columns=settings.columns,
                values=settings.values,
                encoding=settings.encoding,
                time_format=settings.time_format,
            )
        version = version or result.version
        note = "Pass --version to attach this result to the version that was tested."
        if version is not None:
            with registry_of(session) as registry:
                registry.attach_live_test(version, result.to_dict(), repr(result))
            note = f"Attached to version {version}."
        found = result.to_dict() | {"version": version}
        session.show(found, [repr(result), note])
