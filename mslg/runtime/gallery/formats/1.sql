CREATE TABLE model (weights_hash TEXT NOT NULL);

CREATE TABLE videos (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    fingerprint TEXT NOT NULL UNIQUE,
    camera TEXT NOT NULL,
    path BLOB NOT NULL,
    height INTEGER NOT NULL,
    width INTEGER NOT NULL,
    complete INTEGER NOT NULL,
    losses TEXT NOT NULL,       -- a JSON list
    camera_offset BLOB,         -- float32
    even_cosine REAL,
    frame_times BLOB NOT NULL   -- float64
);

-- AUTOINCREMENT: the id of someone forgotten is never given to someone else.
CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL DEFAULT '');

CREATE TABLE tracklets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    video INTEGER NOT NULL REFERENCES videos,
    person INTEGER REFERENCES people ON DELETE CASCADE,  -- NULL until identities have been worked out
    log_odds REAL,
    start_s REAL NOT NULL,
    end_s REAL NOT NULL,
    first_frame INTEGER NOT NULL,
    last_frame INTEGER NOT NULL,
    weight REAL NOT NULL,
    added_at REAL NOT NULL,     -- Unix time
    embedding BLOB NOT NULL,    -- float32
    boxes BLOB NOT NULL         -- float64 rows: frame, time, left, top, right, bottom, score, drift x, drift y, quality
);
CREATE INDEX tracklets_by_video ON tracklets (video);
CREATE INDEX tracklets_by_person ON tracklets (person);

CREATE TABLE crops (
    tracklet INTEGER NOT NULL REFERENCES tracklets ON DELETE CASCADE,
    rank INTEGER NOT NULL,
    jpeg BLOB NOT NULL,
    PRIMARY KEY (tracklet, rank)
);
