"""What `/status` gives in each state of a simulated site."""

from functools import cache

from tests.live.site import Site
from ulter.live.plan import Plan
from ulter.live.status import status_without_a_trial


def _taken_off():
    return Site(0).browse(3000, 0.15).browse(30_000, -0.4, price=2000).status


STATES = {
    "no champion": lambda: Site(0, champion=None).browse(500).status,
    "new": lambda: Site(0).browse(100).status,
    "unproven": lambda: Site(0).browse(2000).status,
    "proven": lambda: Site(0).browse(10_000, 0.43).status,
    "taken off": _taken_off,
    "no design": lambda: status_without_a_trial(Plan("fixed", 3, 10)),
}


@cache
def status(state):
    return STATES[state]() | {"recording": "on"}
