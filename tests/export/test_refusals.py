from dataclasses import replace

import pytest

import ulter
from tests.export.engines import model
from ulter.export.bundle import bundle

LINE = {"slope": 1.0, "centre": 0.0, "range": [0.0, 1.0], "missing": 0.0}


@pytest.mark.parametrize("engine", ["solr", "elasticsearch", "opensearch"])
@pytest.mark.parametrize(
    ("term", "trees", "cause"),
    [
        (LINE, model("stored").trees, "cannot add trees"),
        ({"edges": [1.0], "values": [0.0, 1.0], "missing": 0.0}, [], "age held a stand-in"),
        (LINE | {"slope": 0.0, "missing": 1.0}, [], "presence of age"),
    ],
)
def test_what_an_engine_cannot_express_is_refused_with_the_setting(engine, term, trees, cause):
    ranker = replace(model("stored"), terms=[LINE, term, LINE], trees=trees)
    with pytest.raises(ulter.SettingsError, match=f'{cause}.*preparation = "quantile"'):
        bundle(ranker, engine, name="m", depth=10)


@pytest.mark.parametrize("fields", [{"prize": "x"}, {"price": ""}, {"brand": "_score"}])
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(ulter.SettingsError, match=next(iter(fields))):
        bundle(model("stored"), "solr", name="m", depth=10, fields=fields)


@pytest.mark.parametrize("engine", ["solr", "opensearch"])
def test_two_features_never_share_a_name(engine):
    ranker = ulter.Ranker("linear", [{"feature": "ulter_offset"}], [LINE])
    with pytest.raises(ulter.SettingsError, match="named ulter_offset"):
        bundle(ranker, engine, name="m", depth=10)
