"""The hashes of a request's ids. Scoring and learning both need them, and hashing has a high cost for each call."""

from functools import lru_cache

from ulter.arrays import Array
from ulter.scoring import folded, text_hashes


@lru_cache(maxsize=50_000)
def hash_of(text: str) -> int:
    """For an id that `id_text` has spelt. A missing one is 0."""
    return int(text_hashes([text])[0])


@lru_cache(maxsize=10_000)
def query_hash(query_id: str) -> int:
    return hash_of(folded(query_id))


@lru_cache(maxsize=64)
def hashes_of(doc_ids: tuple[str, ...]) -> Array:
    """Callers share the array, so it is read-only."""
    hashes = text_hashes(doc_ids)
    hashes.flags.writeable = False
    return hashes
