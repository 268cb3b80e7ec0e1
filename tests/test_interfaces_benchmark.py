"""`python -m benchmarks.interfaces` leaves nothing out."""

import re

from typer.main import get_command

from benchmarks.interfaces.commands import COMMANDS
from benchmarks.interfaces.functions import FUNCTIONS
from tests.test_api_page import PUBLIC
from ulter.cli import app


def test_every_command_has_a_case_and_every_case_a_command():
    timed = {name.split()[0] for name in COMMANDS} - {"--help"}
    assert timed == set(get_command(app).commands)


def test_every_public_name_has_a_case():
    timed = set(re.findall(r"\w+", " ".join(FUNCTIONS)))
    assert set(PUBLIC) - timed == set()
