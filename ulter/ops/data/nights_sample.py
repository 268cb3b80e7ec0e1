"""The seals of a long log to the sample that a night studies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ulter.arrays import Scratch
from ulter.logs.assemble import Assembly, Faults, finished, joined_pieces, require_readable
from ulter.logs.cutting import shape_of, taken
from ulter.logs.log import ClickLog
from ulter.logs.pieces import Piece
from ulter.logs.screening import without_shared_ids
from ulter.logs.sealed.late_outcomes import piece_with
from ulter.logs.sealed.sampling import features_of_sample
from ulter.logs.sums import CLICKED
from ulter.logs.unsampled import EveryPage, Size, Unsampled
from ulter.ops.data.long_log import Sealed, SealedPeriod
from ulter.sources.accounting import Accounting
from ulter.sources.log_format import Tables
from ulter.sources.schema import NO_TIME


@dataclass(frozen=True)
class NightsSample:
    """`tables` are the team's own, and `name` is what messages call the log."""

    sealed: Sealed
    feature_pieces: Sequence[Piece]
    tables: Tables
    name: str
    scratch: Scratch

    def assembly(self, most_rows: int) -> Assembly:
        """Its log has at most so many rows. Its accounting and its faults are those of the whole log."""
        periods = self.sealed.periods
        stored = [piece for period in periods for piece in period.seal.pieces]
        options = replace(self.tables.options, position_base=1)
        require_readable(stored, self.feature_pieces, options, self.name, whole=True)
        chances = self.sealed.chances.lowered_to_fit(stored, most_rows)
        pieces = [
            piece_with(period.late, chances.sample_of(piece))
            for period in periods
            for piece in period.seal.pieces
        ]
        sample = self._joined(pieces)
        log = replace(sample.log, accounting=self._accounting(), unsampled=self._unsampled())
        return finished(Assembly(log, sample.faults | self._faults()))

    def _joined(self, pieces: Sequence[Piece]) -> Assembly:
        features = features_of_sample(self.feature_pieces, pieces)
        options = replace(self.tables.options, position_base=1)
        return joined_pieces(pieces, features, options, self.name, self.scratch, Accounting(0))

    def _accounting(self) -> Accounting:
        """Only the latest period's remarks are repeated."""
        *earlier, latest = [seal.summary.accounting for seal in self.sealed.seals]
        parts = [self.tables.accounting, *(replace(own, remarks=()) for own in earlier)]
        total = sum(filter(None, [*parts, self.sealed.accounting]), Accounting(0, unit=latest.unit))
        return total + latest

    def _faults(self) -> Faults:
        """Each kind's count in all periods, and its message from the first."""
        faults: Faults = {}
        for seal in self.sealed.seals:
            for name, (count, message) in seal.summary.faults.items():
                so_far, first_message = faults.get(name, (0, message))
                faults[name] = (so_far + count, first_message)
        return faults

    def _unsampled(self) -> Unsampled[ClickLog]:
        periods = self.sealed.periods
        size = Size(*np.sum([period.seal.summary.size for period in periods], axis=0).tolist())
        late_clicks = sum(int((own.late["bit"] == CLICKED).sum()) for own in periods if own.late)
        latest = [period for period in periods if period.is_latest]
        since = NO_TIME
        if len(latest) < len(periods):
            since = latest[0].first_time if latest else np.iinfo(np.int64).max
        return Unsampled(
            size=size._replace(clicks=size.clicks + late_clicks),
            since=since,
            periods=[EveryPage(period.seal.outline, period.late) for period in latest],
            logs=partial(self._logs, latest),
        )

    def _logs(self, periods: Sequence[SealedPeriod], since: int) -> Iterator[ClickLog]:
        # An empty piece of each shape gives every one of these logs all the features that the sample has.
        stored = [piece for period in self.sealed.periods for piece in period.seal.pieces]
        by_shape = {shape_of(piece): piece for piece in stored}
        empty = [taken(piece, np.zeros(0, np.int64)) for piece in by_shape.values()]
        for period in periods:
            if period.seal.outline["time"][-1] < since:
                continue
            pieces = [piece_with(period.late, piece) for piece in period.seal.pieces]
            yield without_shared_ids(self._joined([*pieces, *empty]).log)
