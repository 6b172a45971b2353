import sqlite3
from contextlib import closing

import pytest

from tests.support.events import Walk
from tests.support.serving import run_service


@pytest.fixture
def site(gallery_file):
    """Return a site file. Person 1's return on Monday and person 2's on Tuesday are low-confidence matches."""
    with closing(sqlite3.connect(gallery_file)) as connection, connection:
        connection.execute("UPDATE tracklets SET log_odds = 9")
        connection.execute("UPDATE tracklets SET log_odds = 0.6 WHERE person = 1 AND start_s > 8")
        connection.execute("UPDATE tracklets SET log_odds = 0.7 WHERE person = 2 AND recording = 2")
    file = gallery_file.with_name("site.toml")
    file.write_text("# Our shop\n[cameras.monday]  # by the door\n")
    return file


@pytest.fixture
def client(site):
    with run_service(site) as http_client:
        yield http_client


@pytest.fixture
def shop(simulated_site, monkeypatch):
    """Return a `SimulatedSite` whose first file, from 0 s to 10 s, has been published. It shows person 1, Ada."""
    for name in ("alerts.sending._POLL_INTERVAL_S", "alerts.sending._MIN_RETRY_DELAY_S", "jobs._RETRY_DELAY_S"):
        monkeypatch.setattr(f"mslg.service.{name}", 0.02)
    simulated_site.index_file([Walk(0, 0, 6)], 0, 10)
    simulated_site.settle()
    simulated_site.gallery.name(1, "Ada")
    return simulated_site
