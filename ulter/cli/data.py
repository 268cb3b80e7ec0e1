"""Commands that change data/: fetch new days, and erase users."""

import sys
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from ulter.cli.console import JsonFlag, command, printable
from ulter.errors import SettingsError, count_of

if TYPE_CHECKING:
    from ulter.ops.forgetting import Plan

app = typer.Typer()

MOST_NAMED = 10  # files; the service records thousands


@app.command()
def pull(
    context: typer.Context,
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Fetch a database's days again from this one.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fetch new days from the database or the object store under [source]."""
    with command(context, as_json) as session:
        from ulter.ops.data import pulling

        workspace = session.workspace
        with workspace.lock("run"):
            files = pulling.pull(workspace, since.date() if since else None)
        session.show({"files": files}, [f"{count_of(len(files), 'file')} new or changed.", *files])


def _described(plan: "Plan") -> list[str]:
    place = "DVC's cache and its remote" if plan.remote else "DVC's cache"
    named, others = list(plan.records.items())[:MOST_NAMED], list(plan.records.values())[MOST_NAMED:]
    return [
        *(f"Remove {count_of(count, 'record')} from {name}." for name, count in named),
        *[f"Remove {sum(others):,} more from {count_of(len(others), 'other file')}; --json names them."] * bool(others),
        *["No file in data/ holds a record of theirs."] * (not plan.records),
        *[f"That includes the features and judgments of the queries that only they made ({plan.queries:,})."]
        * bool(plan.queries),
        f"Rewrite {count_of(len(plan.data_versions), 'data version')} in {place}.",
        *[f"Mark these models as no longer exactly reproducible: {plan.model_versions}."] * bool(plan.model_versions),
        "Clear .ulter/cache/ and exports/labels/.",
    ]


@app.command()
def forget(
    context: typer.Context,
    users: Annotated[list[str], typer.Argument(metavar="USER_ID...")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase users from data/, from every cache, and from every data version within reach."""
    with command(context, as_json) as session:
        from ulter.ops import forgetting
        from ulter.ops.registry import store

        def approve(plan: "Plan") -> bool:
            print(printable("\n".join(_described(plan))), file=sys.stderr)
            if yes or dry_run:
                return not dry_run
            print("This cannot be undone. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise SettingsError("Nothing was erased. Answer y, or pass --yes.")
            return True

        with store.reaching():
            plan, done = forgetting.forget(session.workspace, users, approve)
        session.show(asdict(plan) | {"done": done}, ["Done." if done else "Nothing was erased."])
