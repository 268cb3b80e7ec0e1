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
from great_expectations import expectations as gxe
from great_expectations.core import ExpectationValidationResult
from great_expectations.core.batch_definition import BatchDefinition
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
MOST_VALUES_REMEMBERED = 1000
_PASSED: set[str] = set()  # expectations, each with a set of values that has passed it
_ONE_AT_A_TIME = threading.Lock()  # Great Expectations keeps its context in a global

Expectation = dict[str, Any]  # one rule, as the user's JSON file holds it
Suite = list[Expectation]
Suites = dict[str, Suite]  # by name
StoredCheck = dict[str, Any]  # a Check's fields, as the cache keeps them in JSON


class ValidationError(DataError):
    """The log has failed a check that stops the run. `checks` also holds those that passed, for the report."""

    def __init__(self, checks: list[Check]) -> None:
        super().__init__(checks)
        self.checks = checks

    def __str__(self) -> str:
        return "\n".join(dict.fromkeys(check.detail for check in self.checks if check.blocking))


def load_suites(workspace: Workspace) -> Suites:
    """The workspace's suites, checked. Great Expectations would pass an empty one, and drop a misspelt type."""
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
            cause = " ".join(str(error).split())[:300]
            raise SettingsError(f"expectations/{name} is not a valid suite: {cause}") from None
        if not suite:
            raise SettingsError(
                f"expectations/{name} has 0 expectations, so it would pass anything."
            )
        suites[name.removesuffix(".json")] = suite
    return suites


def _built(expectation: Expectation) -> gxe.Expectation:
    """The library's own object for an expectation."""
    arguments = {key: value for key, value in expectation.items() if key != "id"}
    return ExpectationConfiguration(**arguments).to_domain_obj()


@cache
def _batches() -> BatchDefinition:
    """What hands a frame to Great Expectations. It is slow to set up, so there is one."""
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("log").add_dataframe_asset("log")
    return asset.add_batch_definition_whole_dataframe("log")


def _run(suite: Suite, frame: pd.DataFrame) -> list[ExpectationValidationResult]:
    """One result for each expectation, in the suite's order."""
    if not suite:
        return []
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        batch = _batches().get_batch({"dataframe": frame})
        numbered = [
            _built(expectation | {"meta": {"number": number}})
            for number, expectation in enumerate(suite)
        ]
        built_suite = gx.ExpectationSuite("suite", expectations=numbered)
        outcome = batch.validate(built_suite, result_format="SUMMARY")
    by_number = {result.expectation_config.meta["number"]: result for result in outcome.results}
    # The library keeps only the first of two equal expectations, so the second gets that one's result.
    arguments = [expectation.get("kwargs") for expectation in suite]
    return [
        by_number.get(number) or by_number[arguments.index(own)]
        for number, own in enumerate(arguments)
    ]


def _columns(expectation: Expectation) -> list[str]:
    """The columns that an expectation names."""
    arguments = expectation.get("kwargs", {})
    single = [arguments[key] for key in ("column", "column_A", "column_B") if key in arguments]
    return single + list(arguments.get("column_list", ()))


def _columns_of_suite(suite: Suite) -> set[str]:
    return {name for expectation in suite for name in _columns(expectation)}


def _check(suite: str, expectation: Expectation, passed: bool, detail: str = "") -> Check:
    blocking = not passed and expectation.get("severity", "critical") == "critical"
    return Check(suite, _title(expectation), passed, blocking, detail)


def _title(expectation: Expectation) -> str:
    subject = ", ".join(_columns(expectation)) or "the table"
    return expectation.get("description") or f"{expectation['type']} on {subject}"


def _holds_for_each_value(expectation: Expectation, rows: ClickRows) -> bool:
    """Whether all of a column's distinct values pass, which is much quicker to find than for all its rows."""
    column = expectation["kwargs"]["column"]
    values = rows.distinct(column)
    if expectation["type"] == "expect_column_values_to_not_be_null":
        stand_ins = [None if missing else "a value" for missing in values.isna().unique()]
        values = pd.Series(stand_ins, dtype="str")
    # Day after day a column has the same few values, and each call to the library takes 50 ms.
    key = None
    if len(values) <= MOST_VALUES_REMEMBERED:
        key = json.dumps([expectation, values.sort_values().tolist()], default=str)
    if key in _PASSED:
        return True
    (result,) = _run([expectation], pd.DataFrame({column: values}))
    if not result.success or result.result.get("unexpected_count"):
        return False
    if key:
        _PASSED.add(key)
    return True


def inspect_rows(suite: Suite, rows: ClickRows) -> list[StoredCheck]:
    """Validate one batch of a file, and raise if it must stop the run."""
    columns = _columns_to_read(suite, rows)
    suite = [expectation for expectation in suite if _applies(expectation, columns)]
    passed = [
        expectation
        for expectation in suite
        if _is_by_value(expectation, columns) and _holds_for_each_value(expectation, rows)
    ]
    checks = [_check("clicks", expectation, True) for expectation in passed]

    # The others are run on every row, which also tells where a failure is.
    rest = [expectation for expectation in suite if expectation not in passed]
    frame = pd.DataFrame({name: rows.column(name) for name in columns} if rest else {})
    for expectation, result in zip(rest, _run(rest, frame), strict=True):
        detail = ""
        if not result.success:
            detail = f"{rows.batch.source}: {_row_failure(expectation, result, rows, columns)}"
        checks.append(_check("clicks", expectation, bool(result.success), detail))
    if any(check.blocking for check in checks):
        raise ValidationError(checks)
    return [asdict(check) for check in checks]


def _columns_to_read(suite: Suite, rows: ClickRows) -> set[str]:
    """The columns that the suite may look at, and that the file has."""
    names = _columns_of_suite(suite)
    for expectation in suite:
        may_read_any = not _columns(expectation) or expectation["kwargs"].get("row_condition")
        if may_read_any:
            names |= set(rows.spelling)
    return {name for name in names if name in rows.spelling or rows.batch.spelling(normalise(name))}


def _applies(expectation: Expectation, columns: set[str]) -> bool:
    """An expectation that is marked `if_present` is skipped for a file that lacks its columns."""
    is_optional = expectation.get("meta", {}).get("if_present")
    return not is_optional or set(_columns(expectation)) <= columns


def _is_by_value(expectation: Expectation, columns: set[str]) -> bool:
    if expectation["type"] not in BY_VALUE:
        return False
    arguments = expectation["kwargs"]
    return not arguments.get("row_condition") and arguments["column"] in columns


def _row_failure(
    expectation: Expectation,
    result: ExpectationValidationResult,
    rows: ClickRows,
    columns: set[str],
) -> str:
    """A sentence on how rows fail an expectation. It never shows a user's id."""
    title = _title(expectation)
    named = _columns(expectation)
    absent = [name for name in named if name not in columns]
    if absent:
        return (
            f'no column {absent[0]} in its {len(rows.batch.table):,} rows, which "{title}" needs.'
        )

    is_private = "user_id" in named or rows.spelling.get("user_id") in named
    details = result.result
    offenders = details.get("partial_unexpected_index_list")
    if not offenders:
        observed = str(details.get("observed_value"))[:80]
        return f'fails "{title}".' if is_private else f'fails "{title}" (observed: {observed}).'

    first = offenders[0]
    where = f"{rows.batch.unit} {rows.batch.places[first]}"
    if not is_private:
        where += f", {_shown(details['partial_unexpected_list'][0])}"
    count = count_of(details["unexpected_count"], "row")
    sentence = f'"{title}" fails on {count} (first: {where}).'
    if rows.batch.is_totals_row(first):
        sentence += " That looks like a totals row: remove it."
    return sentence


def _shown(value: object) -> str:
    if np.all(pd.isna(value)):
        return "empty"
    return f"{value:g}" if isinstance(value, float) else repr(value)[:60]


def inspect_log(
    suite: Suite, assembly: Assembly, by_batch: Sequence[list[StoredCheck]]
) -> list[Check]:
    """Validate the whole log, and return its checks together with those of its batches."""
    summary = _summary(assembly)
    unknown = _columns_of_suite(suite) - set(summary)
    if unknown:
        raise SettingsError(
            f"expectations/log.json: no column {min(unknown)}. There are: {', '.join(summary)}."
        )

    checks = _worst_of_each(by_batch)
    unreported = {name: message for name, (_, message) in assembly.faults.items()}
    results = _run(suite, pd.DataFrame([summary]))
    for expectation, result in zip(suite, results, strict=True):
        column = next(iter(_columns(expectation)), "rows")
        value = summary[column]
        measured = f"{column} is {value:,.10g}" if value % 1 == 0 else f"{column} is {value:.3f}"
        check = _check("log", expectation, bool(result.success), measured)
        if check.blocking and column in unreported:
            check = replace(check, detail=unreported.pop(column))
        elif not check.passed:
            detail = (
                f'{assembly.log.name}: fails "{check.name}" in expectations/log.json: {measured}'
            )
            detail += f"{_required_range(expectation)}."
            if column == "set_aside_share":
                detail += f" {assembly.log.accounting}."
            check = replace(check, detail=detail)
        checks.append(check)

    # No suite can allow a log that the estimators cannot use.
    faults = [
        Check("log", name.replace("_", " "), False, True, message)
        for name, message in unreported.items()
    ]
    checks = faults + checks
    if any(check.blocking for check in checks):
        raise ValidationError(checks)
    return checks


def _summary(assembly: Assembly) -> dict[str, float]:
    """The one row that log.json judges."""
    log = assembly.log
    size = log.size_in_files
    summary = {
        **size._asdict(),
        "click_rate": size.clicks / size.rows,
        "features": len(log.feature_names),
        # Features are optional.
        "feature_coverage": log.feature_coverage if log.feature_names else 1.0,
        "randomised_share": float(np.average(log.randomised, weights=log.times_sampled_from)),
        "set_aside_share": log.accounting.lost_share,
    }
    for name, _, _ in FAULTS.values():
        summary[name], _ = assembly.faults.get(name, (0, ""))
    return summary


def _worst_of_each(by_batch: Sequence[list[StoredCheck]]) -> list[Check]:
    """One check for each expectation: its first failure in any batch, or else a pass."""
    worst: dict[str, Check] = {}
    for batch in by_batch:
        for stored in batch:
            check = Check(**stored)
            known = worst.get(check.name)
            if known is None or (known.passed and not check.passed):
                worst[check.name] = check
    return list(worst.values())


def _required_range(expectation: Expectation) -> str:
    """Such as ", and must be at least 1". Empty if the expectation has no bounds."""
    arguments = expectation.get("kwargs", {})
    bounds = []
    if arguments.get("min_value") is not None:
        bounds.append(f"at least {arguments['min_value']}")
    if arguments.get("max_value") is not None:
        bounds.append(f"at most {arguments['max_value']}")
    return f", and must be {' and '.join(bounds)}" if bounds else ""
