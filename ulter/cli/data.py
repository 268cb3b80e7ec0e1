"""Commands that change data/: fetch new days, erase users, and delete what has expired."""

import sys
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from ulter.cli.console import JsonFlag, command, printable
from ulter.errors import SettingsError, count_of

if TYPE_CHECKING:
    from ulter.ops.forgetting import ErasurePlan
    from ulter.ops.retention import Expiry

app = typer.Typer()

MOST_NAMED = 10  # files; the service records thousands
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")]


@app.command()
def pull(
    context: typer.Context,
    since: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], help="Fetch a database's days again from this one."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fetch new days from the database or the object store under [source], and the record from ULTER_STREAM."""
    with command(context, as_json) as session:
        from ulter.ops.data import pulling

        workspace = session.workspace
        with workspace.lock("run"):
            files = pulling.pull(workspace, since.date() if since else None)
        session.show({"files": files}, [f"{count_of(len(files), 'file')} new or changed.", *files])


def _described(plan: "ErasurePlan") -> list[str]:
    """What an erasure will do, in sentences for the user to approve."""
    files = list(plan.records.items())
    people = "1 person" if plan.people == 1 else f"{plan.people:,} people"
    records = sum(plan.records.values())
    lines = [f"Found {people}, with {count_of(records, 'record')} in data/."]
    for name, count in files[:MOST_NAMED]:
        lines.append(f"Remove {count_of(count, 'record')} from {name}.")
    others = [count for _, count in files[MOST_NAMED:]]
    if others:
        lines.append(
            f"Remove {sum(others):,} more from {count_of(len(others), 'other file')}; --json names them."
        )
    if plan.queries:
        lines.append(
            f"That includes the features and judgments of the queries that only they made ({plan.queries:,})."
        )
    place = "DVC's cache and its remote" if plan.remote else "DVC's cache"
    lines.append(f"Rewrite {count_of(len(plan.data_versions), 'data version')} in {place}.")
    if plan.model_versions:
        lines.append(f"Mark these models as no longer exactly reproducible: {plan.model_versions}.")
    lines.append(
        "Clear .ulter/cache/, and the files that `ulter labels` wrote into exports/labels/."
    )
    return lines + [f"Out of reach: {place}" for place in plan.out_of_reach]


def _confirmed(lines: list[str], *, yes: bool, dry_run: bool) -> bool:
    """Show what will be deleted, and ask unless a flag answers."""
    print(printable("\n".join(lines)), file=sys.stderr)
    if yes or dry_run:
        return not dry_run
    print("This cannot be undone. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SettingsError("Nothing was erased. Answer y, or pass --yes.")
    return True


@app.command()
def forget(
    context: typer.Context,
    users: Annotated[list[str], typer.Argument(metavar="USER_ID...")],
    yes: YesFlag = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase users from data/, from every cache, and from this workspace's data versions."""
    with command(context, as_json) as session:
        from ulter.ops import forgetting
        from ulter.ops.registry import store

        def approve(plan: "ErasurePlan") -> bool:
            return _confirmed(_described(plan), yes=yes, dry_run=dry_run)

        with store.reaching():
            plan, done = forgetting.forget(session.workspace, users, approve)
        session.show(asdict(plan) | {"done": done}, ["Done." if done else "Nothing was erased."])


@app.command()
def expire(
    context: typer.Context,
    yes: YesFlag = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete what is past the retention limit, however much that is."""
    with command(context, as_json) as session:
        from ulter.ops import retention
        from ulter.ops.data import versioning
        from ulter.ops.data.cache import trim_cache
        from ulter.ops.data.pulled_record import pull_record
        from ulter.ops.data.validation import load_suites
        from ulter.ops.registry import store

        workspace = session.workspace
        if not workspace.settings.retention.days:
            raise SettingsError("Nothing expires here. Set `days` under [retention] in ulter.toml.")

        def approve(expiry: "Expiry") -> bool:
            return _confirmed([f"Delete {expiry.size}."], yes=yes, dry_run=dry_run)

        with store.reaching(), workspace.lock("run"):
            pull_record(workspace)  # what waits in the stream may have expired too
            snapshot = versioning.record(workspace)
            _, expiry = retention.retain(workspace, snapshot, load_suites(workspace), approve)
            if expiry and expiry.deleted:
                trim_cache(workspace, gigabytes=0)  # it was made of the days that have gone
        lines = []
        if expiry and (expiry.deleted or not expiry.is_due):
            lines = expiry.sentences()
        session.show(asdict(expiry) if expiry else {}, lines or ["Nothing was deleted."])
