from ulter.cli.console import table


def test_columns_align_by_what_a_terminal_shows():
    rows = [{"device": "手机", "propensity": 0.51234}, {"device": "tv", "propensity": 1}]
    assert table(rows) == ["device  propensity", "手机    0.512", "tv      1"]


def test_a_users_text_stays_text_and_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    texts = ["[red]x[/red]", "[/nothing]", ":smile:", "[link=x]y", "long " * 100 + "name"]
    assert table([{"[bold]": text} for text in texts]) == ["[bold]", *texts]
    assert table([{"device": "\x1b[2Jtv\x08\r"}]) == ["device", r"\x1b[2Jtv\x08\r"]
