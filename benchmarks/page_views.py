"""Time each view of the served page on a week's gallery, in CPU seconds of the service.

python -m benchmarks page_views GALLERY

GALLERY is a copy of the people.db that `python -m benchmarks week DIRECTORY` leaves. This benchmark writes to it.
"""

import gc
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from fastapi.testclient import TestClient

from mslg.config import load_site
from mslg.images import encode_jpeg
from mslg.runtime.gallery.database import defer_vacuum
from mslg.runtime.pipeline.sample import load_sample_crops
from mslg.service.page.parts import load_page_indexes
from mslg.service.server import make_app
from mslg.service.state import Service

WEEK_START_S = datetime(2027, 1, 4, tzinfo=UTC).timestamp()
SITE_TEXT = """timezone = "UTC"
[cameras.cam0]
zones.till = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
lines.entrance = [[0.6, 0], [0.6, 1]]
"""


def make_timeline_url(duration_s, step_s):
    end_s = WEEK_START_S + duration_s
    return f"parts/timeline?dated=true&start_s={WEEK_START_S}&end_s={end_s}&origin_s=0&step_s={step_s}"


URLS = {
    "overview": "?",
    "headline counts": "parts/counts?detail=figures",
    "timeline, a week": make_timeline_url(7 * 86400, 21600),
    "timeline, an hour": make_timeline_url(3600, 120),
    "people": "people?",
    "people, last page": "people?offset=24990",
    "people, by id": "people?text=12345",
    "person": "person?id=12345",
    "merge picker": "parts/merge-picker?id=12345",
    "merge preview": "parts/merge?id=12345&id=23456",
    "review": "review?",
    "counts": "parts/counts?",
    "heat map": "api/heatmap.png?camera=cam0",
    "cameras": "cameras?",
    "history": "history?",
    "search by description": "search?description=black+top",
    "search by photo": "parts/search?",
}


def measure_request(client, url, photo):
    start_s = time.process_time()
    url += "&period=all"
    response = client.post(url, content=photo) if url.startswith("parts/search") else client.get(url)
    response.raise_for_status()
    return time.process_time() - start_s


gc.set_threshold(100_000)  # as the command line does
gallery_file, photo = Path(sys.argv[1]).resolve(), encode_jpeg(load_sample_crops()[0])
with tempfile.TemporaryDirectory() as scratch, defer_vacuum(gallery_file):
    (site_file := Path(scratch, "site.toml")).write_text(SITE_TEXT)
    site = load_site(site_file)
    site.gallery = gallery_file
    with closing(Service(site_file, site)) as service, service.open_gallery() as gallery:
        client = TestClient(make_app(service, "token"), headers={"Authorization": "Bearer token"})
        gallery.database.execute("UPDATE tracklets SET log_odds = 1 WHERE id % 100 = 0")  # matches to review
        start_s = time.process_time()
        load_page_indexes(service)
        print(
            f"At start-up, the service loads its sighting and search indexes in {time.process_time() - start_s:.1f} s,"
        )
        start_s = time.process_time()
        list(service.count_index.preload(gallery.database, site))
        print(f"and its counts and heat maps in {time.process_time() - start_s:.1f} s.")
        print(f"{'All footage':24}{'first':>8}{'again':>8}{'after a write':>15}")
        for name, url in URLS.items():
            first_s, again_s = (measure_request(client, url, photo) for _ in range(2))
            gallery.database.execute("UPDATE tracklets SET weight = weight WHERE id = (SELECT max(id) FROM tracklets)")
            print(f"{name:24}{first_s:8.2f}{again_s:8.2f}{measure_request(client, url, photo):15.2f}", flush=True)
