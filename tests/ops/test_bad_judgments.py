"""A run with a file of judgments that cannot be used. All clicks are simulated."""

from tests.helpers import cli


def test_it_stops_before_training(workspace, caplog):
    (workspace / "data/judgments.csv").write_text("query,docid,stars\nlamp,d1,3\n")
    with caplog.at_level("INFO", "ulter.progress"):
        result = cli(workspace, "run")
    steps = [record.getMessage().split()[0] for record in caplog.records if record.name == "ulter.progress"]
    assert result.exit_code == 2
    assert "no column grade" in result.stderr
    assert "validate" in steps
    assert "train" not in steps
