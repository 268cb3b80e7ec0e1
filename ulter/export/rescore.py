"""What the Painless and LTR plugin exports share: the rescore clause, and how a script reads a category."""

from ulter.export.forms import Input

# Results beyond the window keep this much of their score, and so their order. Within it, it rounds away.
QUERY_WEIGHT = 1e-20
# No engine knows this query, so a search that still holds it fails, and does not score with a constant.
YOUR_QUERY: dict[str, object] = {"replace_this_with_your_first_stage_query": {}}

# A float field gives its value widened to a double, so 0.1 arrives as 0.10000000149.
IS_LEVEL = """
boolean isLevel(def value, def input) {
  if (value instanceof Double || value instanceof Float) {
    if (!input.containsKey('number')) { return false; }
    double wanted = ((Number) input.number).doubleValue();
    return value == wanted || value == (float) wanted;
  }
  return value != null && input.spellings.contains(String.valueOf(value));
}
boolean holdsLevel(def values, def input) {
  if (!(values instanceof List)) { return isLevel(values, input); }
  for (int n = 0; n < values.size(); n++) { if (isLevel(values.get(n), input)) { return true; } }
  return false;
}"""


def reading(item: Input) -> dict[str, object]:
    """An input as a script's parameters, so that no name or level is ever read as code."""
    if item.level is None:
        return {"field": item.field}
    # A keyword field keeps the JSON number 3.0 as it was written.
    spellings = list(item.spellings)
    if item.level.removeprefix("-").isdigit():
        spellings.append(f"{item.level}.0")
    params: dict[str, object] = {"field": item.field, "level": item.level, "spellings": spellings}
    if item.number is not None:
        params["number"] = item.number
    return params


def requests(query: dict[str, object], depth: int) -> dict[str, object]:
    """What to add to a search of one shard, and to the two searches that several shards need.

    Each shard rescores a window of its own, so there the window has to be chosen by an earlier search.
    """
    rescore = {
        "window_size": depth,
        "query": {"rescore_query": query, "query_weight": QUERY_WEIGHT, "rescore_query_weight": 1},
    }
    return {
        "request.json": {"rescore": rescore},
        "sharded.json": {
            "first": {"from": 0, "size": depth, "_source": False},
            "second": {"post_filter": {"ids": {"values": []}}, "rescore": rescore},
        },
    }
