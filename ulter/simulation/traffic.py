"""A simulated click table: rankers order a corpus, some lists are randomised, and users click."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of
from ulter.errors import SettingsError
from ulter.simulation.corpus import weak_ranker
from ulter.simulation.users import Users
from ulter.sources.letor import Judgments

DESIGNS = {
    "none": "none",
    "swap": "swap",
    "adjacent": "swap",
    "shuffle": "shuffle",
    "explore": "explore",
}


def simulate(
    corpus: Judgments,
    impressions: int,
    *,
    users: Users | Mapping[str, Users] | None = None,
    rankers: Array | Mapping[str, Array] | None = None,
    designs: Mapping[str, float] | None = None,
    cutoff: int | None = None,
    shuffle_depth: int | None = None,
    skew: float = 0.0,
    repeats: bool = True,
    people: int | None = None,
    prices: Array | None = None,
    start: str = "2026-01-01",
    days: float = 10.0,
    prefix: str = "i",
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each result shown. A result of the top grade is always relevant, grade 0 never.

    Args:
        users: one kind, or one for each device name. Devices share the traffic equally.
        rankers: a score for each row of the corpus, or such scores for each ranker's name.
        designs: the share of traffic for swap (the top with a uniform rank), adjacent, shuffle and
            explore. By default 10% is swapped.
        cutoff: how many results are shown.
        shuffle_depth: shuffle only the top k.
        skew: query i is asked in proportion to (1 / i) ** skew.
        repeats: if false, no query is asked twice.
        people: how many user ids share the traffic.
        prices: for each row of the corpus, what its conversion is worth.
    """
    rng = np.random.default_rng([seed, 3])
    designs = {"swap": 0.1} if designs is None else designs
    shares = list(designs.values())
    is_valid = min(shares, default=0) >= 0 and sum(shares) <= 1 + 1e-9
    if set(designs) - set(DESIGNS) or not is_valid:
        raise SettingsError(
            f"designs are {', '.join(DESIGNS)}, with shares that add up to at most 1."
        )
    if rankers is None:
        rankers = np.nan_to_num(corpus.features) @ weak_ranker(corpus)
    scores = dict(rankers) if isinstance(rankers, Mapping) else {"": rankers}
    devices = dict(users) if isinstance(users, Mapping) else {"": users or Users()}

    query = _queries(len(corpus.query_ids), impressions, skew, repeats, rng)
    available = np.diff(corpus.offsets)[query]
    length = np.minimum(available, cutoff or available)
    offsets = offsets_of(length)
    owner = np.repeat(np.arange(impressions), length)
    position = np.arange(offsets[-1]) - offsets[owner] + 1
    names = np.array([*designs, "none"])
    design = names[np.searchsorted(np.cumsum(shares), rng.random(impressions), "right")]
    design[(design == "explore") & (available == length)] = "none"
    original = _intervene(design, position, owner, offsets, available, shuffle_depth, rng)

    ranker = rng.integers(len(scores), size=impressions)
    device = rng.integers(len(devices), size=impressions)
    tie_break = np.random.default_rng(0).random(len(corpus.grades))
    orders = np.array([np.lexsort((tie_break, -score, corpus.query)) for score in scores.values()])
    result = orders[ranker[owner], corpus.offsets[query][owner] + original - 1]
    relevance = corpus.grades[result] / max(corpus.grades.max(), 1)
    click, conversion = np.zeros((2, len(owner)), np.int8)
    for code, kind in enumerate(devices.values()):
        mine = device[owner] == code
        mine_length = length[device == code]
        first_row = np.repeat(offsets_of(mine_length)[:-1], mine_length)
        click[mine], conversion[mine] = kind.browse(position[mine], relevance[mine], first_row, rng)

    def labelled(codes: Array, labels: Array | pd.Index | list[str]) -> pd.Categorical:
        return pd.Categorical.from_codes(codes, labels)

    seconds = (np.arange(impressions) * (days * 86_400 / impressions)).astype("timedelta64[s]")
    try:
        first_day = np.datetime64(start, "s")
    except ValueError:
        raise SettingsError(f"start must be a date such as 2026-01-01, not {start!r}.") from None
    doc, doc_ids = pd.factorize(corpus.doc_ids)
    logged, logged_names = pd.factorize(pd.Series(design).map(DESIGNS))
    table = {
        "impression_id": labelled(owner, np.char.add(prefix, np.arange(impressions).astype(str))),
        "timestamp": (first_day + seconds)[owner],
        "query_id": labelled(query[owner], corpus.query_ids),
        "doc_id": labelled(doc[result], doc_ids),
        "position": position,
        "click": click,
        "intervention": labelled(logged[owner], logged_names),
        "original_position": original,
    }
    if people:
        person = rng.integers(people, size=impressions)
        table["user_id"] = labelled(person[owner], [f"u{n}" for n in range(people)])
    if isinstance(users, Mapping):
        table["device"] = labelled(device[owner], list(devices))
    if isinstance(rankers, Mapping):
        table["ranker"] = labelled(ranker[owner], list(scores))
    if shuffle_depth:
        table["shuffle_depth"] = np.full(len(owner), shuffle_depth)
    if "explore" in designs:
        table["candidate_count"] = available[owner]
    if any(kind.conversion for kind in devices.values()):
        table["conversion"] = conversion
    if prices is not None:
        table["conversion_value"] = conversion * prices[result]
    return pd.DataFrame(table)


def _queries(
    count: int, impressions: int, skew: float, repeats: bool, rng: np.random.Generator
) -> Array:
    """The number of each impression's query."""
    if impressions < 1 or (not repeats and impressions > count):
        raise SettingsError(f"Cannot draw {impressions:,} impressions from {count:,} queries.")
    if not repeats:
        return rng.permutation(count)[:impressions]
    popularity = np.cumsum(np.arange(1, count + 1) ** -float(skew))
    return np.searchsorted(popularity, rng.random(impressions) * popularity[-1])


def _intervene(
    design: Array,
    position: Array,
    owner: Array,
    offsets: Array,
    available: Array,
    depth: int | None,
    rng: np.random.Generator,
) -> Array:
    """The ranker's position for the result that ends up in each row."""
    original = position.copy()
    length = np.diff(offsets)
    start = offsets[:-1]
    drawn = (rng.random(len(design)) * length).astype(int)
    partners = {"swap": np.zeros_like(drawn), "adjacent": np.maximum(drawn - 1, 0)}
    for name, partner in partners.items():
        a = (start + drawn)[design == name]
        b = (start + partner)[design == name]
        original[a], original[b] = original[b], original[a]

    within_depth = position <= (depth or position)
    shuffled = np.flatnonzero((design == "shuffle")[owner] & within_depth)
    random_order = np.lexsort((rng.random(len(shuffled)), owner[shuffled]))
    original[shuffled] = original[shuffled[random_order]]
    explored = design == "explore"
    below = (rng.random(len(design)) * (available - length)).astype(int)
    original[offsets[1:][explored] - 1] = (length + 1 + below)[explored]
    return original
