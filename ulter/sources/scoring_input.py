"""A file of results to score, read by the same rules as a log."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source
from ulter.sources.tables.feature_columns import matches
from ulter.sources.tables.mapped import mapped_batches

IDS = ("impression_id", "query_id", "doc_id")


def rows_to_score(
    source: Source,
    features: Sequence[str] | None,
    categorical: Sequence[str] | None,
    options: ReadOptions,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Batch by batch, whichever id columns the file has, and the features with any first-stage position.

    An outside model may not say which `features` it reads, or which are `categorical`. It then gets every column,
    and the settings name the categories.
    """
    expected = [normalise(name) for name in features or ()]
    for batch in mapped_batches(source, options, expected, keep_empty_rows=True):
        yield _ids(batch, options), _features(batch, features, categorical, options)


def _ids(batch: Batch, options: ReadOptions) -> pd.DataFrame:
    """Text keeps its own Unicode form, because the caller joins on the ids."""
    spelling = batch.spellings({name: options.their_name(name) for name in IDS})
    ids = {
        name: values.text(batch, own, is_id=True, compose=False).column()
        for name, own in spelling.items()
    }
    return pd.DataFrame(ids, index=range(len(batch.table)))


def _features(
    batch: Batch,
    features: Sequence[str] | None,
    categorical: Sequence[str] | None,
    options: ReadOptions,
) -> pd.DataFrame:
    texts = set(categorical or ())
    if features is None:
        id_columns = [options.their_name(name) for name in IDS]
        features = [name for name in batch.table.column_names if normalise(name) not in id_columns]
        for name in features:
            _, is_word = values.parse_numbers(batch, name)
            if is_word.any():
                texts.add(name)
    if categorical is None:
        texts.update(name for name in features if matches(name, options.categorical))
    spelling = batch.spellings({name: normalise(name) for name in features})
    absent = [name for name in features if name not in spelling]
    if absent:
        raise DataError(
            f"{batch.source}: no column {', '.join(absent[:10])} in its {len(batch.table):,} rows. The model "
            "needs every feature's column, though a value may be missing."
        )
    columns = {}
    for name, own in spelling.items():
        if name in texts:
            # The model matches the Unicode forms of a category itself.
            columns[name] = values.categories(batch, own, compose=False).column()
        else:
            columns[name] = values.numbers(batch, own)
    first_stage = batch.spelling(options.their_name("first_stage_position"))
    if first_stage:
        columns.setdefault("first_stage_position", values.numbers(batch, first_stage))
    return pd.DataFrame(columns)
