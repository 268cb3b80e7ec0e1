"""Replicas of `ulter serve` that share no disk, as real processes on loopback. All clicks are simulated.

The tests tell one story, in order, since starting replicas is what takes the time.
"""

from contextlib import suppress

import numpy as np
import pytest

from benchmarks.replicas.servers import PASSWORD
from benchmarks.replicas.site import SALT, Load, champions_page, click, past, request, running_site, scores
from tests.helpers import answer, wait_for
from ulter.ops.processes.processes import free_port
from ulter.ops.shared.in_valkey import AWAY
from ulter.sources.record_format import FEEDBACK, PAGES


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site")) as made:
        yield made


@pytest.fixture(scope="module")
def replicas(site):
    return site.three_replicas()


def visitors_scores(replica, user):
    """Just after the log that the nightly run has read. None in the control group."""
    moment = past()[0]["timestamp"].max().isoformat()
    asked = request(user) | {"impression_id": f"probe-{user}", "offset": 1, "limit": None, "timestamp": moment}
    page = replica.client.post("/rerank", json=asked).json()
    return np.array([result["score"] for result in page["results"]]) if page["version"] else None


def with_the_champion(replica, users):
    return next(user for user in users if visitors_scores(replica, user) is not None)


def is_known(replica, user):
    stranger = with_the_champion(replica, map(str, range(50)))
    return np.abs(visitors_scores(replica, user) - visitors_scores(replica, stranger)).max() > 0.01


def regular(replica):
    return with_the_champion(replica, past()[0]["user_id"].value_counts().index[1:30])


def test_all_deal_the_same_arms_and_one_with_another_salt_does_not_start(site, replicas):
    stray = site.replica(ULTER_SALT="another")
    arms = [[visitors_scores(replica, f"u{user}") is None for user in range(20)] for replica in replicas]
    assert arms[0] == arms[1] == arms[2]
    assert 0 < sum(arms[0]) < 20
    assert stray.process.wait() == 2
    assert "ULTER_SALT" in stray.log.read_text()


def test_a_click_and_an_item_change_reach_the_others(replicas):
    asked, page = champions_page(replicas[0], "lamp")
    doc_id = list(page)[-1]
    before = scores(replicas[2], "lamp")[doc_id]
    replicas[1].client.post("/feedback", json=click(asked, doc_id))
    wait_for(lambda: scores(replicas[2], "lamp").get(doc_id, np.inf) > before + 0.005, 30)
    replicas[0].client.post("/items", json=[{"doc_id": doc_id, "stock": 7}]).raise_for_status()


def test_one_is_killed_and_valkey_restarts_under_load(site, replicas):
    loads = [Load(replica, 10) for replica in replicas]

    def wait_for_pages():
        enough = len(loads[1].pages) + 20
        wait_for(lambda: len(loads[1].pages) > enough)

    wait_for_pages()
    first_lease = site.lease()
    replicas[0].kill()
    loads[0].stop()
    wait_for(lambda: site.lease() not in (None, first_lease))
    site.valkey.kill()
    wait_for(lambda: AWAY in replicas[1].status()["alerts"])
    wait_for_pages()
    assert replicas[1].client.get("/ready").status_code == 200
    assert replicas[1].client.post("/items", json=[{"doc_id": "a", "stock": 1}]).status_code == 503
    assert PASSWORD not in replicas[1].client.get("/").text
    site.valkey.start()
    wait_for(lambda: AWAY not in replicas[1].status()["alerts"])
    for load in loads[1:]:
        load.stop()

    assert [loads[1].failures, loads[2].failures] == [0, 0]
    sent = loads[1].pages.keys() | loads[2].pages.keys()
    wait_for(lambda: sent <= set(site.pulled(PAGES)["impression_id"]) & set(site.pulled(FEEDBACK)["impression_id"]))
    pages = site.pulled(PAGES).query("position == 1")["impression_id"]
    assert pages.is_unique
    assert site.pulled(FEEDBACK)["impression_id"].is_unique
    # The new decider has counted what came since the old one's last save, and nothing twice.
    wait_for(lambda: answer(site.nightly.root, "status")["live"]["pages"] >= len(sent) + len(loads[0].pages) // 2)
    assert replicas[1].status()["pages"] <= len(pages) + 10


def test_a_new_replica_has_caught_up_when_it_is_ready_even_without_the_registry(site, replicas):
    away = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    replicas[0] = new = site.replica(**away)
    new.wait_for()
    assert scores(new, "lamp") == pytest.approx(scores(replicas[1], "lamp"), abs=0.01)
    assert is_known(new, regular(new))
    impression = champions_page(new, "lamp", limit=None)[0]["impression_id"]
    wait_for(lambda: impression in set(site.pulled(PAGES)["impression_id"]))
    assert site.pulled(PAGES).query("impression_id == @impression")["stock"].max() == 7


def test_forget_reaches_the_running_replicas(site, replicas):
    user = regular(replicas[1])
    assert is_known(replicas[1], user)
    assert answer(site.nightly.root, "forget", user, "--yes")["done"]
    for replica in replicas:
        wait_for(lambda: scores(replica, "lamp") == pytest.approx(scores(replica, "never asked")), 30)  # noqa: B023
        assert not is_known(replica, user)


def test_forget_leaves_the_users_page_in_none_of_valkeys_files(site, replicas):
    def is_on_disk():
        files = site.nightly.root.parent.glob("valkey-*/**/*.*")
        with suppress(FileNotFoundError):  # Valkey is replacing them
            return any(b"their-last-page" in path.read_bytes() for path in files if path.is_file())
        return True

    asked = request("leaving-user") | {"impression_id": "their-last-page"}
    replicas[1].client.post("/rerank", json=asked).raise_for_status()
    wait_for(is_on_disk)
    assert answer(site.nightly.root, "forget", "leaving-user", "--yes")["done"]
    wait_for(lambda: not is_on_disk())


def test_the_lift_and_the_champion_outlast_a_valkey_that_comes_back_empty(site, replicas):
    saved = site.pages_at_last_save()
    site.valkey.kill()
    site.valkey.start(empty=True)
    status = wait_for(lambda: answer(site.nightly.root, "status")["live"])
    assert status["version"] == 1
    wait_for(lambda: "LOST ITS DATA" in "".join(replicas[1].status()["alerts"]))
    wait_for(lambda: site.valkey.client.hlen("ulter:ulter-ranker:documents") == 4)
    assert site.pages_at_last_save() >= saved > 0
    assert scores(replicas[1], "lamp")


def test_no_secret_is_in_a_log_or_in_valkey(site, replicas):
    logs = "".join(replica.log.read_text() for replica in replicas)
    assert "Events wait" in logs
    assert PASSWORD not in logs
    stored = [path.read_bytes() for path in site.nightly.root.parent.glob("valkey-*/**/*.aof")]
    assert b"ULTER_SALT" in b"".join(stored)
    assert SALT.encode() not in b"".join(stored)
