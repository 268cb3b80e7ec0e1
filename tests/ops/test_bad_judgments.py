"""A run with a file of judgments that cannot be used. All clicks are simulated."""

from tests.helpers import cli


def test_it_stops_before_training(workspace):
    (workspace / "data/judgments.csv").write_text("query,docid,stars\nlamp,d1,3\n")
    result = cli(workspace, "run")
    steps = [line.partition(" ")[0] for line in result.stderr.splitlines()]
    assert result.exit_code == 2
    assert "no column grade" in result.stderr
    assert "validate" in steps
    assert "train" not in steps
