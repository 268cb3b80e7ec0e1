"""Great Expectations: `clicks.json` judges every row, and `log.json` a one-row summary of the log."""

import json
import logging
import threading
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import great_expectations as gx
import numpy as np
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

from ulter.errors import DataError, SettingsError, count_of
from ulter.logs.assemble import FAULTS, Assembly
from ulter.ops.workspace import Workspace, default_suites
from ulter.report.result import Check
from ulter.sources.schema import normalise
from ulter.sources.tables.click_table import ClickRows

# These look at one value at a time, so a column passes them exactly when its distinct values do.
BY_VALUE = {
    f"expect_column_values_to_{rule}"
    for rule in (
        "not_be_null",
        "be_between",
        "be_in_set",
        "not_be_in_set",
        "match_regex",
        "not_match_regex",
    )
}
_HELD: set[str] = set()  # expectations, each with a set of values that has passed it
_ONE_AT_A_TIME = threading.Lock()  # Great Expectations keeps its context in a global

Expectation = dict[str, Any]  # one rule, as the user's JSON file holds it
Suite = list[Expectation]
Suites = dict[str, Suite]  # by name


class ValidationError(DataError):
    def __init__(self, checks: list[Check]) -> None:
        super().__init__(checks)
        self.checks = checks

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys(check.detail for check in self.checks if check.blocking))


def load_suites(workspace: Workspace) -> dict[str, Suite]:
    """The workspace's suites. Great Expectations would pass an empty one, and drop a misspelt type."""
    texts = default_suites()
    for path in sorted((workspace.root / "expectations").glob("*.json")):
        if path.name not in texts:
            raise SettingsError(
                f"expectations/{path.name} would never run. The suites are {' and '.join(sorted(texts))}."
            )
        texts[path.name] = path.read_text(encoding="utf-8-sig")
    suites = {}
    for name, text in texts.items():
        try:
            suite = json.loads(text)["expectations"]
            for expectation in suite:
                _built(expectation)
        except Exception as error:  # the library raises a dozen unrelated kinds
            raise SettingsError(
                f"expectations/{name} is not a valid suite: {' '.join(str(error).split())[:300]}"
            ) from None
        if not suite:
            raise SettingsError(
                f"expectations/{name} has 0 expectations, so it would pass anything."
            )
        suites[name.removesuffix(".json")] = suite
    return suites


def _built(expectation: dict[str, Any]) -> Any:
    return ExpectationConfiguration(
        **{key: value for key, value in expectation.items() if key != "id"}
    ).to_domain_obj()


@cache
def _batches() -> Any:
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    return (
        context.data_sources.add_pandas("log")
        .add_dataframe_asset("log")
        .add_batch_definition_whole_dataframe("log")
    )


def _run(suite: Suite, frame: pd.DataFrame) -> list[Any]:
    """One result for each expectation, in the suite's order."""
    if not suite:
        return []
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        batch = _batches().get_batch({"dataframe": frame})
        numbered = [
            _built({**expectation, "meta": {"number": number}})
            for number, expectation in enumerate(suite)
        ]
        outcome = batch.validate(
            gx.ExpectationSuite("suite", expectations=numbered), result_format="SUMMARY"
        )
    results = {result.expectation_config.meta["number"]: result for result in outcome.results}
    # The library keeps only the first of two equal expectations.
    return [
        results.get(number) or results[[e["kwargs"] for e in suite].index(suite[number]["kwargs"])]
        for number in range(len(suite))
    ]


def _columns(expectation: dict[str, Any]) -> list[str]:
    named = expectation.get("kwargs", {})
    return [
        *(named[key] for key in ("column", "column_A", "column_B") if key in named),
        *named.get("column_list", ()),
    ]


def _check(suite: str, expectation: dict[str, Any], passed: bool, detail: str = "") -> Check:
    blocking = not passed and expectation.get("severity", "critical") == "critical"
    return Check(suite, _title(expectation), passed, blocking, detail)


def _title(expectation: dict[str, Any]) -> str:
    return (
        expectation.get("description")
        or f"{expectation['type']} on {', '.join(_columns(expectation)) or 'the table'}"
    )


def _holds_for_each_value(expectation: dict[str, Any], rows: ClickRows) -> bool:
    values = rows.distinct(expectation["kwargs"]["column"])
    if expectation["type"] == "expect_column_values_to_not_be_null":
        values = pd.Series(
            [None if missing else "a value" for missing in values.isna().unique()], dtype="str"
        )
    # Day after day a column has the same few values, and each call to the library takes 50 ms.
    key = (
        json.dumps([expectation, values.sort_values().tolist()], default=str)
        if len(values) <= 1000
        else None
    )
    if key not in _HELD:
        (result,) = _run([expectation], pd.DataFrame({expectation["kwargs"]["column"]: values}))
        if not result.success or result.result.get("unexpected_count"):
            return False
        _HELD.update([key] if key else [])
    return True


def inspect_rows(suite: Suite, rows: ClickRows) -> list[dict[str, Any]]:
    """Validate one batch of a file, and raise if it must stop the run."""
    names = {name for expectation in suite for name in _columns(expectation)}
    if any(not _columns(e) or e["kwargs"].get("row_condition") for e in suite):
        names |= set(rows.spelling)
    columns = {
        name for name in names if name in rows.spelling or rows.batch.spelling(normalise(name))
    }
    suite = [
        e for e in suite if not e.get("meta", {}).get("if_present") or set(_columns(e)) <= columns
    ]

    quick = [
        e
        for e in suite
        if e["type"] in BY_VALUE
        and not e["kwargs"].get("row_condition")
        and e["kwargs"]["column"] in columns
    ]
    passed = [expectation for expectation in quick if _holds_for_each_value(expectation, rows)]

    checks = [_check("clicks", expectation, True) for expectation in passed]
    rest = [expectation for expectation in suite if expectation not in passed]
    frame = pd.DataFrame({name: rows.column(name) for name in columns if rest})
    for expectation, result in zip(rest, _run(rest, frame), strict=True):
        detail = (
            ""
            if result.success
            else f"{rows.batch.source}: {_row_failure(expectation, result.result, rows, columns)}"
        )
        checks.append(_check("clicks", expectation, bool(result.success), detail))
    if any(check.blocking for check in checks):
        raise ValidationError(checks)
    return [asdict(check) for check in checks]


def _row_failure(
    expectation: dict[str, Any], result: dict[str, Any], rows: ClickRows, columns: set[str]
) -> str:
    title = _title(expectation)
    if absent := [name for name in _columns(expectation) if name not in columns]:
        return (
            f'no column {absent[0]} in its {len(rows.batch.table):,} rows, which "{title}" needs.'
        )
    private = {"user_id", rows.spelling.get("user_id")} & set(_columns(expectation))
    if not (offenders := result.get("partial_unexpected_index_list")):
        return f'fails "{title}"' + (
            "." if private else f" (observed: {str(result.get('observed_value'))[:80]})."
        )
    value = result["partial_unexpected_list"][0]
    shown = (
        "empty"
        if np.all(pd.isna(value))
        else f"{value:g}"
        if isinstance(value, float)
        else repr(value)[:60]
    )
    where = f"{rows.batch.unit} {rows.batch.places[offenders[0]]}" + (
        "" if private else f", {shown}"
    )
    advice = (
        " That looks like a totals row: remove it."
        if rows.batch.is_totals_row(offenders[0])
        else ""
    )
    return f'"{title}" fails on {count_of(result["unexpected_count"], "row")} (first: {where}).{advice}'


def inspect_log(
    suite: Suite, assembly: Assembly, by_batch: Sequence[list[dict[str, Any]]]
) -> list[Check]:
    """Validate the whole log, and return its checks together with those of its batches."""
    log, accounting = assembly.log, assembly.log.accounting
    summary = {
        "rows": len(log),
        "impressions": log.impressions,
        "clicks": log.clicks,
        "click_rate": log.clicks / len(log),
        "features": len(log.feature_names),
        "feature_coverage": log.feature_coverage
        if log.feature_names
        else 1.0,  # features are optional
        "randomised_share": float(log.randomised.mean()),
        "set_aside_share": accounting.lost_share,
    } | {name: assembly.faults.get(name, (0, ""))[0] for name, _, _ in FAULTS.values()}
    if unknown := {name for expectation in suite for name in _columns(expectation)} - set(summary):
        raise SettingsError(
            f"expectations/log.json: no column {min(unknown)}. There are: {', '.join(summary)}."
        )

    worst: dict[str, Check] = {}
    for check in (Check(**check) for checks in by_batch for check in checks):
        if check.name not in worst or (worst[check.name].passed and not check.passed):
            worst[check.name] = check
    checks, unclaimed = list(worst.values()), dict(assembly.faults)
    for expectation, result in zip(suite, _run(suite, pd.DataFrame([summary])), strict=True):
        column = next(iter(_columns(expectation)), "rows")
        bounds = [
            f"at {word} {expectation['kwargs'][key]}"
            for key, word in (("min_value", "least"), ("max_value", "most"))
            if expectation["kwargs"].get(key) is not None
        ]
        check = _check(
            "log",
            expectation,
            bool(result.success),
            f"{column} is {summary[column]:,.10g}"
            if summary[column] % 1 == 0
            else f"{column} is {summary[column]:.3f}",
        )
        if check.blocking and column in unclaimed:
            check = replace(check, detail=unclaimed.pop(column)[1])
        elif not check.passed:
            wanted = f", and must be {' and '.join(bounds)}" if bounds else ""
            because = f" {accounting}." if column == "set_aside_share" else ""
            check = replace(
                check,
                detail=f'{log.name}: fails "{check.name}" in expectations/log.json: {check.detail}{wanted}.{because}',
            )
        checks.append(check)
    # No suite can allow a log that the estimators cannot use.
    checks = [
        Check("log", name.replace("_", " "), False, True, message)
        for name, (_, message) in unclaimed.items()
    ] + checks
    if any(check.blocking for check in checks):
        raise ValidationError(checks)
    return checks
