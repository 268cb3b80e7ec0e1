"""A Painless rescore for Elasticsearch or OpenSearch, with no plugin.

The script is the same for every model, which travels as its parameters. So no model meets the limit
on a script's size, and no field name is ever read as code.
"""

from ulter.export.forms import FIRST_STAGE_SCORE, Export, Input, linear_shift
from ulter.export.rescore import IS_LEVEL, YOUR_QUERY, reading, requests
from ulter.ranking.model.ranker import Ranker

SCRIPT = (
    IS_LEVEL
    + """
int size = params.inputs.size();
double[] x = new double[size];
double score = params.shift;
for (int i = 0; i < size; i++) {
  def input = params.inputs[i];
  def value = null;
  if (params.request.containsKey(input.field)) { value = params.request[input.field]; }
  else if (input.field == '_score') { value = _score; }
  else if (input.containsKey('level')) { value = doc[input.field]; }
  else if (doc[input.field].size() > 0) { value = doc[input.field].value; }
  if (input.containsKey('level')) { x[i] = holdsLevel(value, input) ? 1 : 0; }
  else if (value == null) { x[i] = Double.NaN; }
  else if (value instanceof Boolean) { x[i] = value ? 1 : 0; }
  else { x[i] = ((Number) value).floatValue(); }
  def term = params.terms[i];
  if (Double.isNaN(x[i])) { score += term.missing; }
  else if (term.containsKey('slope')) { score += term.slope * (x[i] - term.centre); }
  else {
    List edges = term['edges'];
    int low = 0;
    int high = edges.size();
    while (low < high) {
      int middle = (low + high) / 2;
      if (x[i] < edges[middle]) { high = middle; } else { low = middle + 1; }
    }
    score += term['values'][low];
  }
}
for (def tree : params.trees) {
  int node = 0;
  while (node >= 0) {
    double v = x[tree.input[node]];
    boolean left = Double.isNaN(v) ? tree.missing_left[node] : v < tree.threshold[node];
    node = left ? tree.left[node] : tree.right[node];
  }
  score += tree.leaves[-node - 1];
}
// Only a linear model far outside its training range falls below 1; this keeps it positive and in order.
return score >= 1 ? score : 1 / (2 - score);
"""
)


def export_painless(ranker: Ranker, inputs: list[Input], name: str, depth: int) -> Export:
    """The search requests, which hold the script and the model."""
    lowest_leaves = sum(min(tree["leaves"]) for tree in ranker.trees)
    shift = 1 + linear_shift(ranker) - lowest_leaves
    readings = [reading(item) for item in inputs]
    trees = [
        {part: values for part, values in tree.items() if part != "counts"} for tree in ranker.trees
    ]
    params = {
        "request": {},
        "shift": shift,
        "inputs": readings,
        "terms": ranker.terms,
        "trees": trees,
    }
    script = {"lang": "painless", "source": SCRIPT, "params": params}
    # A rescorer is not told the first-stage score: `_score` is that of the query beside the script.
    query = (
        YOUR_QUERY if any(item.field == FIRST_STAGE_SCORE for item in inputs) else {"match_all": {}}
    )
    return Export(
        requests({"script_score": {"query": query, "script": script}}, depth),
        ranker.features,
        shift,
    )
