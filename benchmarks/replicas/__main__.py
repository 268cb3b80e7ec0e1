"""Three replicas under load, of which the deciding one is killed, and then Valkey is killed and started again.

python -m benchmarks.replicas [PAGES_A_SECOND_FOR_EACH]

It needs the valkey-server that `make test-stream` installs.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import show
from benchmarks.replicas.servers import Replica, seconds_until
from benchmarks.replicas.site import Load, Site, champions_page, click, running_site, scores
from ulter.sources.record_format import FEEDBACK, PAGES

CLICKS_TIMED = 20
PHASE_SECONDS = 10
RISE = 0.008  # in a score; a click adds about 0.016, and the clicks for other queries move it by about 0.001


def seconds_for_a_click(replicas: list[Replica], number: int) -> float:
    """From sending a click to one replica, until its result has risen at both of the others."""
    here, *others = replicas[number % 3 :] + replicas[: number % 3]
    query = f"timed-{number}"
    asked, page = champions_page(here, query)
    time.sleep(1)  # so that the page itself has had its effect
    doc_id = list(page)[-1]
    before = [scores(other, query).get(doc_id, np.inf) for other in others]

    def has_risen() -> bool:
        now = [scores(other, query).get(doc_id, np.inf) for other in others]
        return all(own >= earlier + RISE for own, earlier in zip(now, before, strict=True))

    began = time.monotonic()
    here.client.post("/feedback", json=click(asked, doc_id)).raise_for_status()
    seconds_until(has_risen, 0.05, patience=30)
    return time.monotonic() - began


def under_faults(site: Site, replicas: list[Replica], rate: float) -> dict[str, str]:
    loads = [Load(replica, rate) for replica in replicas]
    waits = [seconds_for_a_click(replicas, number) for number in range(CLICKS_TIMED)]

    first_lease = site.lease()
    replicas[0].kill()
    killed_at = time.monotonic()
    loads[0].stop()
    seconds_until(lambda: site.lease() not in (None, first_lease))
    takeover = time.monotonic() - killed_at
    time.sleep(PHASE_SECONDS)
    site.valkey.kill()
    time.sleep(PHASE_SECONDS)
    site.valkey.start()
    time.sleep(PHASE_SECONDS)
    for load in loads[1:]:
        load.stop()
    time.sleep(2)
    for replica in replicas[1:]:
        replica.stop()

    rows = site.pulled(PAGES)
    pages = rows.loc[rows["position"] == 1, "impression_id"]
    clicks = site.pulled(FEEDBACK)["impression_id"]
    lost = []
    for load in loads:
        lost_pages = load.pages.keys() - set(pages)
        lost_clicks = load.clicks.keys() - set(clicks)
        lost.append([*map(load.pages.get, lost_pages), *map(load.clicks.get, lost_clicks)])
    answered = set(pages).union(*(load.pages for load in loads))  # the timed clicks had pages too
    seconds = np.concatenate([load.seconds for load in loads[1:]])
    return {
        "Pages and clicks of the load": f"{sum(len(load.pages) + len(load.clicks) for load in loads):,}",
        "Requests that failed on the other two": f"{loads[1].failures + loads[2].failures}",
        "Their time for a page: median, 99%, longest": ", ".join(
            f"{1000 * own:.0f} ms" for own in np.quantile(seconds, [0.5, 0.99, 1])
        ),
        "Lost from the other two": f"{len(lost[1]) + len(lost[2])}",
        "Lost from the killed one": f"{len(lost[0])}, in its last {killed_at - min(lost[0], default=killed_at):.2f} s",
        "In the record twice": f"{pages.duplicated().sum() + clicks.duplicated().sum()}",
        "Pages answered; counted by the controller": f"{len(answered):,}; {site.pages_at_last_save():,}",
        "Until another replica decides": f"{takeover:.1f} s",
        "Until a click has changed pages at both others: median, longest": (
            f"{np.median(waits):.2f} s, {max(waits):.2f} s"
        ),
    }


def main() -> None:
    rate = float(sys.argv[1]) if len(sys.argv) > 1 else 30
    with tempfile.TemporaryDirectory() as folder, running_site(Path(folder)) as site:
        figures = under_faults(site, site.three_replicas(), rate)
    rows = [{"": name, "Measured": figure} for name, figure in figures.items()]
    show(f"Three replicas, with {rate:g} pages a second each", rows)


if __name__ == "__main__":
    main()
