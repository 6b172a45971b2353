"""A vacuum in short transactions, between which live cameras can write. SQLite's VACUUM holds one lock throughout.

When SQLite moves rows between pages, it can leave copies of them in a page's unused space. `secure_delete` zeroes
that space only when the whole page is freed. Each table is therefore rebuilt, so that all of its pages are freed:

1. An empty shadow table is created, with the same indexes. Triggers repeat each later write in it.
2. The rows are copied to it in batches.
3. The two tables exchange their pages, by swapping root pages. Both have the same rows, so no reader sees a change.
4. The shadow table, which now has the old pages, is emptied in batches and dropped.

After an interruption the original tables are complete, and the next vacuum deletes any shadow table.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from threading import Event

import numpy as np

from mslg.runtime.gallery.database import (
    SHADOW_PREFIX,
    Database,
    GalleryUnavailableError,
    VacuumPendingError,
    quote_identifier,
)

_BATCH_BYTES = 2 << 20  # per transaction, which takes tens of milliseconds
_MAX_BATCH_ROWS = 2000
_MIN_PAUSE_S = 0.03  # a connection that has just begun to wait for a lock polls at least every 25 ms
_AFFECTED_ROWIDS = {"INSERT": "new.rowid", "UPDATE": "old.rowid, new.rowid", "DELETE": "old.rowid"}


class _StoppedError(Exception):
    """The caller's `stop` event was set."""


def vacuum_online(database: Database, stop: Event) -> None:
    """Like `Database.vacuum_if_pending`, without blocking other connections. Return early if `stop` is set.

    Only one process may run this on a gallery at a time. The file does not shrink, but its free pages are reused.
    """
    with suppress(_StoppedError):
        while database.is_vacuum_pending():  # an erasure during one pass needs another
            database.vacuum_if_pending(partial(_rewrite_file, database, stop) if database.is_large() else None)


def _rewrite_file(database: Database, stop: Event) -> None:
    """Run each step of `rebuild_tables`, and release the gallery for at least as long as the step took."""
    assert database.path
    used_bytes, free_page_bytes = database.measure_size()
    if shutil.disk_usage(database.path).free + free_page_bytes < used_bytes:
        raise VacuumPendingError(
            f"{database.name}: the deletion is done, but traces may remain in the file. The scrub is pending, and "
            f"needs {(used_bytes - free_page_bytes) / 1e6:,.0f} MB of free disk space."
        )
    step_start_s = time.monotonic()
    for _ in rebuild_tables(database):
        if stop.wait(max(time.monotonic() - step_start_s, _MIN_PAUSE_S)):
            raise _StoppedError
        step_start_s = time.monotonic()


def rebuild_tables(database: Database) -> Iterator[None]:
    """Move every table and index to new pages. Yield after each transaction, when no lock is held.

    Virtual and WITHOUT ROWID tables are skipped. The gallery's schema has none.
    """
    for shadow in database.list_shadow_tables():
        yield from _drop_shadow(database, shadow)
    for table in database.fetch_column(
        "SELECT name FROM pragma_table_list "
        "WHERE schema = 'main' AND type = 'table' AND NOT wr AND name NOT GLOB 'sqlite_*' ORDER BY name"
    ):
        shadow = SHADOW_PREFIX + table
        column_list = ", ".join(["rowid", *_list_quoted_columns(database, table)])
        copy_clause = (
            f"INTO {quote_identifier(shadow)} ({column_list}) SELECT {column_list} FROM {quote_identifier(table)}"
        )
        _create_shadow(database, table, shadow, copy_clause)
        yield
        yield from _run_in_batches(database, table, f"INSERT OR IGNORE {copy_clause} WHERE rowid BETWEEN ? AND ?")
        _swap_pages(database, table, shadow)
        yield
        yield from _drop_shadow(database, shadow)


def _list_quoted_columns(database: Database, table: str) -> list[str]:
    return list(map(quote_identifier, database.fetch_column("SELECT name FROM pragma_table_info(?)", table)))


def _create_shadow(database: Database, table: str, shadow: str, copy_clause: str) -> None:
    """Create `shadow` with the columns, constraints and indexes of `table`, and the triggers that keep it current."""
    query = "SELECT type, name, sql FROM sqlite_master WHERE tbl_name = ? AND type != 'trigger' AND sql IS NOT NULL"
    with database.transaction():
        for kind, name, statement in database.execute(f"{query} ORDER BY type DESC", table):
            command = "CREATE UNIQUE INDEX" if statement.startswith("CREATE UNIQUE") else f"CREATE {kind}"
            target = f"ON {quote_identifier(shadow)}" if kind == "index" else ""
            definition = statement[statement.index("(") :]
            database.execute(f"{command} {quote_identifier(SHADOW_PREFIX + name)} {target} {definition}")
        # The row is read again, because another trigger may have changed it since the triggering statement.
        for operation, rowids in _AFFECTED_ROWIDS.items():
            trigger = quote_identifier(f"{shadow}_{operation}")
            database.execute(
                f"CREATE TRIGGER {trigger} AFTER {operation} ON {quote_identifier(table)} "
                f"BEGIN DELETE FROM {quote_identifier(shadow)} WHERE rowid IN ({rowids}); "
                f"INSERT OR REPLACE {copy_clause} WHERE rowid IN ({rowids}); END"
            )


def _run_in_batches(database: Database, table: str, statement: str) -> Iterator[None]:
    """Run `statement` for consecutive rowid ranges of `table`, which it takes as its two parameters.

    Rows that are added meanwhile with higher rowids are left to the triggers.
    """
    row_bytes = " + ".join(f"ifnull(length({column}), 0)" for column in _list_quoted_columns(database, table))
    query = (
        f"SELECT rowid, {row_bytes} FROM {quote_identifier(table)} WHERE rowid BETWEEN ? AND ? ORDER BY rowid LIMIT ?"
    )
    first_rowid, max_rowid = (
        database.fetch_value(f"SELECT {bound}(rowid) FROM {quote_identifier(table)}") for bound in ("min", "max")
    )
    while rows := database.execute(query, first_rowid, max_rowid, _MAX_BATCH_ROWS):
        rowids, sizes = zip(*rows, strict=True)
        row_count = int(np.searchsorted(np.cumsum(sizes), _BATCH_BYTES)) + 1
        last_rowid = rowids[:row_count][-1]
        database.execute(statement, first_rowid, last_rowid)
        first_rowid = last_rowid + 1
        yield


def _swap_pages(database: Database, table: str, shadow: str) -> None:
    """Exchange the b-trees of `table` and its indexes with those of `shadow`.

    This is SQLite's procedure for editing the schema table. Renaming would not do, since indexes cannot be renamed.
    """
    query = "SELECT name, rootpage FROM sqlite_master WHERE tbl_name = ? AND type != 'trigger'"
    with database.transaction():
        root_pages, shadow_root_pages = dict(database.execute(query, table)), dict(database.execute(query, shadow))
        counterparts = {name.replace(SHADOW_PREFIX, "", 1): name for name in shadow_root_pages}
        if counterparts.keys() != root_pages.keys():
            raise GalleryUnavailableError(f"another process changed the schema of table {table}")
        database.execute("PRAGMA writable_schema = ON")
        try:
            for name, shadow_name in counterparts.items():
                update = "UPDATE sqlite_master SET rootpage = ? WHERE name = ? AND type != 'trigger'"
                database.execute(update, shadow_root_pages[shadow_name], name)
                database.execute(update, root_pages[name], shadow_name)
            # A new version makes every connection read the schema again.
            database.execute(f"PRAGMA schema_version = {database.fetch_value('PRAGMA schema_version') + 1}")
        finally:
            database.execute("PRAGMA writable_schema = RESET")


def _drop_shadow(database: Database, shadow: str) -> Iterator[None]:
    """Empty and drop `shadow`. Its triggers remain until then, so that an erasure still reaches its rows at once."""
    yield from _run_in_batches(database, shadow, f"DELETE FROM {quote_identifier(shadow)} WHERE rowid BETWEEN ? AND ?")
    database.drop_shadow_table(shadow)
    yield
