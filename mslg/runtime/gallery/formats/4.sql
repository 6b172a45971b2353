-- From format 3.
-- Erasures are in seconds, which survive re-encoding, and outlive their recording.
ALTER TABLE erasures RENAME TO frame_erasures;
DROP INDEX erasures_by_recording;
CREATE TABLE erasures (
    recording INTEGER NOT NULL,  -- in recordings or in removed_recordings
    start_s REAL NOT NULL,
    end_s REAL NOT NULL,
    -- 'masked': a tracklet was erased, and its overlaps with others are in masks.
    -- 'unmasked': a tracklet was erased before there were masks.
    -- 'exempt': a tracklet overlapped an erasure in time, and was only removed with its recording.
    kind TEXT NOT NULL
);
CREATE INDEX erasures_by_recording ON erasures (recording);
INSERT INTO erasures SELECT
    recording,
    time_of_frame(frame_times, first_frame, duration_s / max(frames, 1)),
    time_of_frame(frame_times, last_frame, duration_s / max(frames, 1)),
    'unmasked'
FROM frame_erasures JOIN recordings ON id = recording ORDER BY recording;
DROP TABLE frame_erasures;

-- What identifies the footage of a removed recording that has erasures.
CREATE TABLE removed_recordings (
    id INTEGER PRIMARY KEY,
    camera TEXT NOT NULL,
    start REAL,
    duration_s REAL NOT NULL,
    head TEXT,
    named TEXT
);

-- The parts of a tracklet's boxes that someone who is not stored overlaps. Clips blur them.
CREATE TABLE masks (
    tracklet INTEGER PRIMARY KEY REFERENCES tracklets ON DELETE CASCADE,
    regions BLOB NOT NULL  -- float32 rows: start time, end time, left, top, right, bottom, 1 if in front
);

-- One row.
CREATE TABLE erasure_state (
    token TEXT,                 -- random, and replaced by each erasure. NULL if there has been none.
    legacy_added_until REAL     -- tracklets added up to this Unix time age from added_at, as in format 3
);
INSERT INTO erasure_state SELECT
    CASE WHEN EXISTS (SELECT * FROM erasures) THEN hex(randomblob(8)) END,
    (SELECT max(added_at) FROM tracklets);
