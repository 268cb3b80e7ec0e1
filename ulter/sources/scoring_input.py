"""A file of results to score, read by the same rules as a log."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ulter.errors import DataError
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source, read_batches

IDS = ("impression_id", "query_id", "doc_id")


def rows_to_score(
    source: Source, features: Sequence[str], categorical: Sequence[str], options: ReadOptions
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Batch by batch, whichever id columns the file has, and the features with any first-stage position."""
    expected = [*map(normalise, features), *map(options.their_name, IDS)]
    for batch in read_batches(source, expected, options.encoding, keep_empty_rows=True):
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
            if name in categorical
            else values.numbers(batch, own[name])
            for name in features
        }
        if first_stage := batch.spelling(options.their_name("first_stage_position")):
            columns.setdefault("first_stage_position", values.numbers(batch, first_stage))
        yield pd.DataFrame(ids, index=range(len(batch.table))), pd.DataFrame(columns)
