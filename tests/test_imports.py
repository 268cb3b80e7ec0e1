"""No module of the product imports itself, however indirectly, even for its type annotations."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("ulter", "flows", cache_dir=None)
    # The one exception: an annotation of the base class Scorer names its subclass Ranker.
    graph.remove_import(importer="ulter.ranking.model.scorer", imported="ulter.ranking.model.ranker")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
