"""A file of results to score, read by the same rules as a log."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ulter.errors import DataError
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
    wanted, id_columns = features, [options.their_name(name) for name in IDS]
    for batch in mapped_batches(
        source, options, [*map(normalise, wanted or ())], keep_empty_rows=True
    ):
        others = [name for name in batch.table.column_names if normalise(name) not in id_columns]
        features = others if wanted is None else wanted
        texts = (
            [name for name in features if matches(name, options.categorical)]
            if categorical is None
            else categorical
        )
        if wanted is None:
            texts = [
                *texts,
                *(name for name in others if values.parse_numbers(batch, name)[1].any()),
            ]
        own = {name: spelling for name in features if (spelling := batch.spelling(normalise(name)))}
        if absent := [name for name in features if name not in own]:
            raise DataError(
                f"{source.name}: no column {', '.join(absent[:10])} in its {len(batch.table):,} rows. The model "
                "needs every feature's column, though a value may be missing."
            )
        # Text keeps its own Unicode form: the caller joins on the ids, and the model matches categories itself.
        ids = {
            name: values.text(batch, spelling, is_id=True, compose=False).column()
            for name in IDS
            if (spelling := batch.spelling(options.their_name(name)))
        }
        columns = {
            name: values.categories(batch, own[name], compose=False).column()
            if name in texts
            else values.numbers(batch, own[name])
            for name in features
        }
        if first_stage := batch.spelling(options.their_name("first_stage_position")):
            columns.setdefault("first_stage_position", values.numbers(batch, first_stage))
        yield pd.DataFrame(ids, index=range(len(batch.table))), pd.DataFrame(columns)
