-- From format 1. A new gallery is made by running both files, so every gallery has the same tables.
ALTER TABLE videos RENAME TO recordings;
ALTER TABLE tracklets RENAME COLUMN video TO recording;
ALTER TABLE recordings RENAME COLUMN even_cosine TO threshold;

ALTER TABLE model ADD COLUMN location BLOB;  -- of the bundle or checkpoint, unless it is the bundled model

ALTER TABLE recordings ADD COLUMN name TEXT NOT NULL DEFAULT '';  -- of its result files
ALTER TABLE recordings ADD COLUMN start REAL;                     -- Unix time
ALTER TABLE recordings ADD COLUMN utc_offset_s REAL;
ALTER TABLE recordings ADD COLUMN duration_s REAL NOT NULL DEFAULT 0;
ALTER TABLE recordings ADD COLUMN frames INTEGER NOT NULL DEFAULT 0;
ALTER TABLE recordings ADD COLUMN resumed_at_s TEXT NOT NULL DEFAULT '[]';  -- JSON
ALTER TABLE recordings ADD COLUMN provisional INTEGER NOT NULL DEFAULT 0;   -- its run did not end, so ids may change
ALTER TABLE recordings ADD COLUMN file_state TEXT;  -- size and modification time, by which a file is skipped unread
ALTER TABLE recordings ADD COLUMN options TEXT;     -- JSON: how it was indexed and placed
ALTER TABLE recordings ADD COLUMN named TEXT;       -- the date and time in its name
-- The signature of its pictures. Rows from format 1 have none, and `fingerprint` is their file's SHA-256.
ALTER TABLE recordings ADD COLUMN head TEXT;
ALTER TABLE recordings ADD COLUMN pictures INTEGER;
ALTER TABLE recordings ADD COLUMN digest TEXT;
UPDATE recordings SET
    name = camera,
    frames = length(frame_times) / 8,
    duration_s = max(duration_of(frame_times), ifnull((SELECT max(end_s) FROM tracklets WHERE recording = recordings.id), 0)),
    frame_times = packed(frame_times);  -- now zlib of int64 steps in microseconds
CREATE INDEX recordings_by_end ON recordings (start + duration_s);
CREATE INDEX recordings_by_camera ON recordings (camera, start);
CREATE INDEX recordings_by_head ON recordings (head, named);
CREATE INDEX recordings_by_path ON recordings (path);
CREATE INDEX provisional_recordings ON recordings (id) WHERE provisional;

ALTER TABLE people ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0;  -- their tracklets are never decided again
ALTER TABLE people ADD COLUMN appearance BLOB;  -- float32, from their latest tracklets. NULL when out of date.
ALTER TABLE people ADD COLUMN weight REAL;
ALTER TABLE people ADD COLUMN revision INTEGER NOT NULL DEFAULT 0;  -- rises whenever an appearance is written
UPDATE people SET pinned = 1;
CREATE INDEX people_by_revision ON people (revision);
CREATE INDEX people_out_of_date ON people (id) WHERE appearance IS NULL;

ALTER TABLE crops ADD COLUMN time_s REAL;

-- Ids that are no longer in use, and who has their sightings.
CREATE TABLE merges (old INTEGER PRIMARY KEY, new INTEGER NOT NULL REFERENCES people ON DELETE CASCADE);
CREATE INDEX merges_by_new ON merges (new);

-- When someone forgotten was in view, so that indexing the recording again does not bring them back.
CREATE TABLE erasures (
    recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
    first_frame INTEGER NOT NULL,
    last_frame INTEGER NOT NULL
);
CREATE INDEX erasures_by_recording ON erasures (recording);
-- Format 1 did not note where, so after any deletion it may have been anywhere.
INSERT INTO erasures SELECT id, 1, frames FROM recordings
WHERE (SELECT count(*) FROM people) < (SELECT seq FROM sqlite_sequence WHERE name = 'people');

-- Has a row from an erasure until the file has been rewritten.
CREATE TABLE IF NOT EXISTS scrub_owed (since REAL);
