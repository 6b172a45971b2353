"""A large gallery defers its vacuum and reports it. The service then runs it in short transactions."""

import shutil
import sqlite3
from contextlib import closing
from itertools import islice
from threading import Event

import numpy as np
import pytest

from mslg import Gallery
from mslg.runtime.gallery import online_vacuum
from mslg.runtime.gallery.database import Database, VacuumPendingError, defer_vacuum
from mslg.runtime.gallery.online_vacuum import rebuild_tables, vacuum_online

SECRET = b"Ada Secret"


@pytest.fixture
def large_gallery(gallery_file, monkeypatch):
    """Return the path of a gallery that counts as large, and whose batches are small."""
    monkeypatch.setattr("mslg.runtime.gallery.database._MAX_QUICK_VACUUM_BYTES", 0)
    monkeypatch.setattr(online_vacuum, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(online_vacuum, "_MIN_PAUSE_S", 0)
    return gallery_file


def forget_with_stale_copies(path):
    """Erase a person, then write `SECRET` into each b-tree page's unused space, where page moves leave row copies.

    The pages of SQLite's own tables, which hold no personal data, are skipped.
    """
    with Gallery(path) as gallery:
        gallery.forget(1)
        sequence_page = gallery.database.fetch_value(
            "SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_sequence'"
        )
    content = bytearray(path.read_bytes())
    for start in range(4096, len(content), 4096):
        page = content[start : start + 4096]
        is_internal = b"CREATE " in page or start == 4096 * (sequence_page - 1)
        gap_start, gap_end = 12 + 2 * int.from_bytes(page[3:5]), int.from_bytes(page[5:7])
        if page[0] in (2, 5, 10, 13) and not is_internal and gap_start + len(SECRET) <= gap_end:  # the b-tree types
            content[start + gap_start : start + gap_start + len(SECRET)] = SECRET
    path.write_bytes(content)
    assert content.count(SECRET) > 20


def dump_database(database):
    schema = database.execute("SELECT type, name, sql FROM sqlite_master ORDER BY name")
    tables = [name for kind, name, _ in schema if kind == "table" and name != "sqlite_sequence"]
    rows = {table: database.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid") for table in tables}
    return schema, rows, dict(database.execute("SELECT name, seq FROM sqlite_sequence"))


def test_forget_zeroes_rows_and_reports_the_pending_scrub(large_gallery, caplog):
    with Gallery(large_gallery) as gallery:
        gallery.name(1, SECRET.decode())
        statements = []
        gallery.database._connection.set_trace_callback(statements.append)
        assert gallery.forget(1) == 1
    assert "VACUUM" not in statements and SECRET not in large_gallery.read_bytes()
    assert caplog.text.count("scrub is pending") == 1
    content = large_gallery.read_bytes()
    with Gallery(large_gallery) as gallery:
        assert [person.identity for person in gallery.people()] == [2, 3]
    assert (caplog.text.count("scrub is pending"), large_gallery.read_bytes()) == (2, content)


@pytest.mark.parametrize("method", ["scrub", "index", "retention", pytest.param("online", marks=pytest.mark.slow)])
def test_pending_scrub_removes_stale_copies(large_gallery, method):
    forget_with_stale_copies(large_gallery)
    with Gallery(large_gallery) as gallery:
        {
            "scrub": gallery.scrub,
            "index": lambda: Database(large_gallery, create=True).close(),
            "retention": lambda: gallery.forget(older_than_days=30),
            "online": lambda: vacuum_online(gallery.database, Event()),
        }[method]()
        assert not gallery.database.is_vacuum_pending()
        assert [person.identity for person in gallery.people()] == [2, 3]
    assert SECRET not in large_gallery.read_bytes()


def write_at_random(database, rng):
    """Insert, update, replace or delete rows, directly or by cascade."""
    columns = "recording, person, start_s, end_s, first_frame, last_frame, weight, added_at, embedding, boxes"
    tracklet_id = int(rng.choice(database.fetch_column("SELECT id FROM tracklets")))
    statements = [
        f"INSERT INTO tracklets ({columns}) SELECT {columns} FROM tracklets WHERE id = ?1",
        "INSERT OR IGNORE INTO crops SELECT ?1, 7, boxes, 0 FROM tracklets WHERE id = ?1",
        "INSERT OR REPLACE INTO masks VALUES (?1, zeroblob(28 * ?1))",
        "INSERT OR REPLACE INTO deliveries VALUES ('consumer ' || (?1 % 3), ?1)",
        "UPDATE tracklets SET weight = weight + 1, person = 1 + (person + 1) % 3 WHERE id = ?1",
        "UPDATE people SET name = name || 'x' WHERE id = ?1 % 4",
        "DELETE FROM tracklets WHERE id = ?1 AND id > 2",
    ]
    database.execute(statements[rng.integers(len(statements))], tracklet_id)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_rebuild_keeps_writes_between_its_steps(large_gallery, tmp_path, seed):
    reference_file = shutil.copy(large_gallery, tmp_path / "reference.db")
    with (
        closing(Database(large_gallery)) as database,
        closing(Database(large_gallery)) as writer,
        closing(Database(reference_file)) as reference,
    ):
        for connection in (database, writer, reference):
            connection.execute("PRAGMA busy_timeout = 0")  # a lock that is held between steps fails the test
            connection.execute("PRAGMA synchronous = OFF")
        assert not database.execute("SELECT name FROM pragma_table_list WHERE wr")  # these would not be rebuilt
        writer_rng, reference_rng = np.random.default_rng(seed), np.random.default_rng(seed)
        for _ in rebuild_tables(database):
            for _ in range(4):
                write_at_random(writer, writer_rng)
                write_at_random(reference, reference_rng)
        assert dump_database(writer) == dump_database(reference)
        assert database.execute("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_rebuild_copies_a_bounded_amount_in_each_step(large_gallery):
    with closing(Database(large_gallery)) as database:
        database.execute("DELETE FROM crops")
        database.execute_many("INSERT INTO crops VALUES (1, ?, zeroblob(1000), 0)", ([rank] for rank in range(40)))
        counts = [
            database.fetch_value("SELECT count(*) FROM vacuum_shadow_crops")
            for _ in rebuild_tables(database)
            if "vacuum_shadow_crops" in database.list_shadow_tables()
        ]
    assert (max(counts), np.abs(np.diff(counts)).max()) == (40, 4)


@pytest.mark.slow
@pytest.mark.parametrize("step_count", [3, 12])
@pytest.mark.parametrize("is_online", [False, True])
def test_interrupted_rebuild_is_completed(large_gallery, step_count, is_online):
    forget_with_stale_copies(large_gallery)
    with defer_vacuum(large_gallery), closing(Database(large_gallery)) as database:
        schema, rows, _ = dump_database(database)
        assert len(list(islice(rebuild_tables(database), step_count))) == step_count
        vacuum_online(database, Event()) if is_online else database.vacuum_if_pending()
        new_schema, new_rows, _ = dump_database(database)
        assert new_schema == schema and not database.is_vacuum_pending()
        assert [new_rows[table] for table in ("tracklets", "people")] == [rows["tracklets"], rows["people"]]
    assert SECRET not in large_gallery.read_bytes()


def test_online_vacuum_stays_pending_if_stopped_or_short_of_space(large_gallery, monkeypatch):
    with Gallery(large_gallery) as gallery:
        gallery.forget(1)
        (stop := Event()).set()
        vacuum_online(gallery.database, stop)
        assert gallery.database.is_vacuum_pending()
        usage = shutil.disk_usage(large_gallery)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
        with pytest.raises(VacuumPendingError, match="free disk space"):
            vacuum_online(gallery.database, Event())
        assert gallery.database.is_vacuum_pending()


def test_deferred_forget_fails_while_a_reader_keeps_the_rows_in_the_file(large_gallery, monkeypatch):
    monkeypatch.setattr("mslg.runtime.gallery.database._CHECKPOINT_TIMEOUT_MS", 10)
    with closing(sqlite3.connect(large_gallery, isolation_level=None)) as reader, Gallery(large_gallery) as gallery:
        reader.execute("PRAGMA journal_mode = WAL")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM people").fetchall()
        with pytest.raises(VacuumPendingError, match="write-ahead log"):
            gallery.forget(1)
