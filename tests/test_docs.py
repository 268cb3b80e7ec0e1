"""The docs name only files and headings that exist, and give the formula that the code uses."""

import re

import numpy as np
import pytest

from tests.helpers import ROOT
from ulter.scoring import remembered

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:ulter|flows|tests|benchmarks)/[\w/.]*[\w/]")
FILE_TO_CREATE = re.compile(r"Save\s+(?:it|this)\s+as\s+`[^`]+`")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_source_path_exists(page):
    text = FILE_TO_CREATE.sub("", page.read_text(encoding="utf-8"))
    paths = SOURCE_PATH.findall(text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_every_benchmark_exists(page):
    named = re.findall(r"-m benchmarks\.(\w+)", page.read_text(encoding="utf-8"))
    present = {path.stem for path in (ROOT / "benchmarks").iterdir()}
    assert set(named) - present == set()


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_memory_formula_is_the_one_that_scores():
    section = (ROOT / "docs/learners.md").read_text(encoding="utf-8").split("### The exact rule")[1]
    formula = re.search(r"```text\n(.*?)```", section, re.DOTALL)[1]
    clicks = np.array([6.0, 0.0, 1.5, 0.0])
    exposure = np.array([20.0, 0.0, 3.0, 45.0])
    score = np.array([0.1, 0.3, -0.2, 0.05])
    settings = {"strength": 20.0, "level": 0.15}

    on_the_page = {"clicks": clicks, "exposure": exposure, "score": score, **settings}
    exec(formula, on_the_page)

    in_the_code = remembered(np.column_stack([clicks, exposure]), score, np.zeros(4, int), settings)
    assert np.allclose(on_the_page["added"], in_the_code)
