"""docs/api.md runs as written, and leaves no public name out."""

import ast
import inspect
import re

import ulter
from tests.helpers import ROOT
from ulter import serving

PAGE = ROOT / "docs/api.md"
TEXT = PAGE.read_text(encoding="utf-8")
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PROSE = BLOCK.sub("", TEXT)
SERVING = [
    name
    for name, value in vars(serving).items()
    if not name.startswith("_") and inspect.getmodule(value) is serving and callable(value)
]
PUBLIC = {name: getattr(ulter, name) for name in ulter.__all__} | {name: getattr(serving, name) for name in SERVING}


def test_the_examples_run_and_have_the_members_that_the_tables_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {}
    for block in BLOCK.finditer(TEXT):
        lines_before = "\n" * TEXT.count("\n", 0, block.start(1))  # so that a traceback shows the page's own line
        exec(compile(lines_before + block[1], PAGE, "exec"), made)

    tables = re.findall(r"\| An? `(\w+)` has \|.*\n((?:\|.*\n)+)", PROSE)
    assert tables
    for kind, rows in tables:
        example = next(value for value in made.values() if isinstance(value, PUBLIC[kind]))
        first_column = " ".join(row.split("|")[1] for row in rows.splitlines())
        members = set(re.findall(rf"`(?:{kind}\.)?(\w+)", first_column)) - {"len"}
        assert [name for name in members if not hasattr(example, name)] == []


def test_every_public_name_is_described_and_has_an_example():
    code = ast.parse("\n".join(BLOCK.findall(TEXT)))
    used = {ast.unparse(node) for node in ast.walk(code) if isinstance(node, ast.Attribute)}
    wanted = {f"ulter.{name}" for name in ulter.__all__} | {f"serving.{name}" for name in SERVING}
    assert {"ulter.train", "serving.intervene"} <= wanted
    assert wanted - used == set()
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", PROSE)] == []


def test_the_signatures_name_real_arguments():
    signatures = [(name, text) for name, text in re.findall(r"`(\w+)\((.*?)\)`", PROSE) if name in PUBLIC]
    assert signatures
    for name, text in signatures:
        written = re.findall(r"(?:^|, )\**(\w+)", text)
        assert [each for each in written if each not in inspect.signature(PUBLIC[name]).parameters] == [], name
