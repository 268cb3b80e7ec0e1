"""Commands for a team's own models: labels to train one on, and why a result scores as it does."""

from pathlib import Path
from typing import Annotated

import typer

from ulter.cli.analysis import Files, Format, read_clicks
from ulter.cli.console import JsonFlag, command, table
from ulter.cli.registry import registry_of, rows_for
from ulter.errors import DataError, SettingsError

app = typer.Typer()
MOST_PARTS = 15


@app.command()
def labels(
    context: typer.Context,
    files: Files = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="parquet, csv, letor, quepid, workbench or trec."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A file; under exports/labels/ by default.")
    ] = None,
    least_weight: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Leave out pairs with less; 0.5 for graded lists."),
    ] = None,
    log_format: Format = None,
    as_json: JsonFlag = False,
) -> None:
    """Write debiased relevance to train on, or as a graded judgment list."""
    with command(context, as_json) as session:
        from ulter.bias.labels import labels as debiased
        from ulter.export.judgment_lists import label_files
        from ulter.ops.files import write_atomically
        from ulter.studies import measure_bias

        settings = session.settings.overridden(format=log_format)
        log = read_clicks(session, files, settings)
        bias = measure_bias(log, settings)
        train = settings.train
        found = debiased(
            log, bias, train.label, conversion_weight=train.conversion_weight, features=True
        )
        is_csv = out is not None and out.suffix == ".csv"
        kind = (to or ("csv" if is_csv else "parquet")).lower()
        contents, pairs = label_files(found, kind, least_weight)
        # The first file is the main one, and any others are named after it.
        main_ending, *other_endings = contents
        main = out or session.workspace.own_path("exports/labels") / f"{kind}{main_ending}"
        paths = [main] + [main.with_name(main.stem + ending) for ending in other_endings]
        for path, content in zip(paths, contents.values(), strict=True):
            write_atomically(path, content)

        doubts = [f"A check on the curve failed: {finding}" for finding in bias.blocking]
        names = [str(path) for path in paths]
        written = {
            "files": names,
            "pairs": pairs,
            "left_out": len(found) - pairs,
            "warnings": doubts,
        }
        headline = f"{pairs:,} of {len(found):,} pairs of a query and a result:"
        session.show(written, [bias.reason, *doubts, headline, *names])


@app.command()
def explain(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument()] = None,
    impression: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A page that the service recorded, in place of a file."),
    ] = None,
    version: Annotated[int | None, typer.Option(help="Another version than the champion.")] = None,
    between: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="DOC DOC", help="Why the first scores above the second."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """What each feature, the first stage's rank and memory add to each row's score, as CSV."""
    with command(context, as_json) as session, registry_of(session) as registry:
        from ulter.export.spreadsheet import as_csv
        from ulter.service.past_pages import PastPage
        from ulter.sources.record_format import RECORD_FOLDER

        if impression and not file and version is None:
            page = PastPage.find(session.workspace.root / RECORD_FOLDER, impression)
            chosen = registry.version(page.version)
            ids, parts = page.explained(registry.ranker(chosen, "explained"))
        elif file and not impression:
            chosen = registry.version(version)
            model = registry.ranker(chosen, "explained")
            ids, rows = rows_for(session, model, file)
            parts = model.explain(rows)
        else:
            raise SettingsError("Give a file, or else --impression, which takes no --version.")
        scores = parts.sum(axis=1)
        if between is None and session.as_json:
            found = {
                "scores": scores.tolist(),
                "ids": ids.to_dict("list"),
                "contributions": parts.to_dict("list"),
            }
            session.show({"version": chosen.number} | found, [])
            return
        if between is None:
            scored = ids.assign(score=scores)
            taken = {name: f"{name}_feature" for name in scored}
            session.show_csv(as_csv(scored.join(parts.rename(columns=taken))))
            return
        if "doc_id" not in ids:
            raise SettingsError(
                f"--between names results by doc_id, and {file} has no such column."
            )
        for doc in between:
            count = int((ids["doc_id"] == doc).sum())
            if count != 1:
                raise DataError(
                    f"{file or impression} has {count} rows for {doc}. Give it the one page that holds both results."
                )
        first, second = between
        first_parts = parts[ids["doc_id"] == first].iloc[0]
        second_parts = parts[ids["doc_id"] == second].iloc[0]
        gaps = (first_parts - second_parts).sort_values(key=abs, ascending=False)
        largest = gaps[:MOST_PARTS]
        lines = [{"part": name, "difference": f"{gap:+.4f}"} for name, gap in largest.items()]
        total = gaps.sum()
        side = "above" if total >= 0 else "below"
        session.show(
            {"version": chosen.number, "difference": total, "contributions": gaps.to_dict()},
            [f"{first} scores {abs(total):.4f} {side} {second}.", *table(lines)],
        )
