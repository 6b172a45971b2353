-- From format 4.
-- The event log outlives its tracklets. It is append-only, except for erasure.
ALTER TABLE events RENAME TO format_4_events;
DROP INDEX events_by_tracklet;
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    added_at REAL NOT NULL,     -- Unix time
    body TEXT NOT NULL,         -- JSON
    original INTEGER,           -- the sequence number of the event that this row revises or withdraws
    -- 'current': the latest version of an event, which consumers have or will get.
    -- 'redacted': the same, but an erasure changed its body, so consumers may have another version.
    -- NULL: revised, withdrawn, or a notification such as 'corrected'.
    state TEXT,
    -- Where it happened, and to whom. These follow the tracklet, and are equal in all rows of one event.
    tracklet INTEGER REFERENCES tracklets ON DELETE SET NULL,
    person INTEGER,             -- the tracklet's last person, whose id may have been retired
    recording INTEGER,
    offset_s REAL,              -- in the recording, clamped to the tracklet's span
    -- Copies of the ids in the body, so that an erasure finds them by index.
    identity INTEGER,
    was INTEGER,
    sighting INTEGER
);
INSERT INTO events SELECT
    sequence, e.added_at, body, NULL,
    CASE WHEN tracklet AND json_extract(body, '$.event') != 'corrected' THEN 'current' END,
    tracklet,
    coalesce(person, (SELECT new FROM merges WHERE old = watched), watched, json_extract(body, '$.identity')),
    recording,
    ifnull((julianday(json_extract(body, '$.time')) - 2440587.5) * 86400 - start, json_extract(body, '$.time_s')),
    json_extract(body, '$.identity'), json_extract(body, '$.was'), json_extract(body, '$.sighting')
FROM format_4_events e LEFT JOIN tracklets t ON t.id = tracklet LEFT JOIN recordings r ON r.id = recording;
DELETE FROM sqlite_sequence WHERE name = 'events';
UPDATE sqlite_sequence SET name = 'events' WHERE name = 'format_4_events';
DROP TABLE format_4_events;

-- Format 3 attached all of a sighting's events to its first tracklet, and could keep those of erased people.
CREATE TEMP VIEW known_ids AS SELECT id FROM people UNION ALL SELECT old FROM merges;
CREATE TEMP VIEW displaced_events AS SELECT sequence FROM events JOIN tracklets ON id = tracklet
WHERE offset_s NOT BETWEEN start_s - 0.5 AND end_s + 0.5;
DELETE FROM events WHERE identity NOT IN known_ids AND identity
AND (person NOT IN known_ids OR sequence IN displaced_events);
DELETE FROM events WHERE identity IS NULL AND was NOT IN known_ids AND person;
UPDATE events SET (tracklet, recording, offset_s) = (
    SELECT t.id, t.recording, here.start + offset_s - there.start
    FROM recordings here CROSS JOIN tracklets t CROSS JOIN recordings there ON there.id = t.recording
    WHERE here.id = events.recording AND t.person = events.person AND there.camera = here.camera
    AND (there.start + start_s <= here.start + offset_s + 0.002 OR t.id = events.tracklet)
    ORDER BY there.start + start_s DESC LIMIT 1
) WHERE state = 'current' AND sequence IN displaced_events AND EXISTS (
    SELECT * FROM tracklets t JOIN recordings r ON r.id = t.recording WHERE t.id = tracklet AND t.person AND start
);
UPDATE events SET offset_s = (SELECT max(start_s, min(offset_s, end_s)) FROM tracklets WHERE id = tracklet);
UPDATE events SET identity = person, body = json_set(body, '$.identity', person)
WHERE identity AND identity NOT IN known_ids;
UPDATE events SET was = NULL, body = json_set(body, '$.was', NULL) WHERE identity AND was AND was NOT IN known_ids;
UPDATE events SET sighting = tracklet, body = json_set(body, '$.sighting', tracklet)
WHERE tracklet AND NOT EXISTS (SELECT * FROM tracklets WHERE id = sighting);
DROP VIEW displaced_events;
DROP VIEW known_ids;

CREATE INDEX events_by_tracklet ON events (tracklet);
CREATE INDEX events_by_person ON events (person, recording);
CREATE INDEX events_by_original ON events (original) WHERE original IS NOT NULL;
CREATE INDEX detached_events ON events (recording) WHERE tracklet IS NULL;
CREATE INDEX events_by_former_identity ON events (identity) WHERE identity != person;
CREATE INDEX events_by_was ON events (was) WHERE was IS NOT NULL;
CREATE INDEX events_by_other_sighting ON events (sighting) WHERE sighting IS NOT tracklet;

-- Partial, so that only queries with `person > 0` use it.
CREATE INDEX tracklet_spans ON tracklets (recording, person, start_s, end_s, added_at) WHERE person > 0;
CREATE INDEX recordings_by_duration ON recordings (camera, duration_s);

-- The regions, as JSON, that each camera's events were computed with.
CREATE TABLE event_regions (camera TEXT PRIMARY KEY, regions TEXT NOT NULL);

-- The spans in which a person's events may differ from what the log says. The triggers below maintain them.
CREATE TABLE pending_spans (
    id INTEGER PRIMARY KEY,
    recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
    person INTEGER NOT NULL,
    start_s REAL NOT NULL,
    end_s REAL NOT NULL,
    is_backfill INTEGER NOT NULL,            -- the footage was published before, so nothing in it is news
    is_deferred INTEGER NOT NULL DEFAULT 0,  -- only the end of a sighting that may continue is unpublished
    UNIQUE (recording, person, is_backfill)
);
CREATE INDEX pending_spans_by_person ON pending_spans (person);

-- Inserting into this view adds a pending span, or widens the one that exists.
CREATE VIEW new_pending_spans AS SELECT recording, person, start_s, end_s, is_backfill FROM pending_spans;
CREATE TRIGGER add_pending_span INSTEAD OF INSERT ON new_pending_spans WHEN NEW.person IS NOT NULL BEGIN
    INSERT INTO pending_spans (recording, person, start_s, end_s, is_backfill)
    VALUES (NEW.recording, NEW.person, NEW.start_s, NEW.end_s, NEW.is_backfill)
    ON CONFLICT (recording, person, is_backfill) DO UPDATE
    SET start_s = min(start_s, excluded.start_s), end_s = max(end_s, excluded.end_s), is_deferred = 0;
END;

-- Inserting into this view marks the tracklets of a recording, and of its camera's recordings within 4 s of it.
CREATE VIEW new_pending_recordings AS SELECT recording, is_backfill FROM pending_spans;
CREATE TRIGGER add_pending_recording INSTEAD OF INSERT ON new_pending_recordings BEGIN
    INSERT INTO new_pending_spans SELECT recording, person, start_s, end_s, NEW.is_backfill FROM tracklets
    WHERE recording = NEW.recording OR recording IN (
        SELECT there.id FROM recordings here CROSS JOIN recordings there ON there.camera = here.camera
        WHERE here.id = NEW.recording AND there.start + there.duration_s >= here.start - 4 AND there.start
        BETWEEN here.start - 4 - (SELECT max(duration_s) FROM recordings WHERE camera = here.camera)
        AND here.start + here.duration_s + 4
    );
END;

CREATE TRIGGER events_after_tracklet_insert AFTER INSERT ON tracklets BEGIN
    INSERT INTO new_pending_spans VALUES (NEW.recording, NEW.person, NEW.start_s, NEW.end_s, 0);
END;
CREATE TRIGGER events_after_tracklet_update AFTER UPDATE OF person, boxes ON tracklets
WHEN OLD.person IS NOT NEW.person OR OLD.boxes != NEW.boxes BEGIN
    INSERT INTO new_pending_spans VALUES
        (OLD.recording, OLD.person, OLD.start_s, OLD.end_s, 0), (NEW.recording, NEW.person, NEW.start_s, NEW.end_s, 0);
    UPDATE events SET person = NEW.person WHERE tracklet = NEW.id AND person != NEW.person;
END;
CREATE TRIGGER events_after_tracklet_delete AFTER DELETE ON tracklets BEGIN
    INSERT INTO new_pending_spans VALUES (OLD.recording, OLD.person, OLD.start_s, OLD.end_s, 0);
END;
CREATE TRIGGER events_after_merge AFTER INSERT ON merges BEGIN
    UPDATE events SET person = NEW.new WHERE person = NEW.old;
    INSERT INTO new_pending_spans
    SELECT recording, NEW.new, start_s, end_s, is_backfill FROM pending_spans WHERE person = NEW.old;
    DELETE FROM pending_spans WHERE person = NEW.old;
END;
CREATE TRIGGER events_before_recording_update BEFORE UPDATE OF camera, start, height, width ON recordings
WHEN (OLD.camera, OLD.start, OLD.height, OLD.width) IS NOT (NEW.camera, NEW.start, NEW.height, NEW.width) BEGIN
    INSERT INTO new_pending_recordings VALUES (OLD.id, 0);
END;
CREATE TRIGGER events_before_recording_delete BEFORE DELETE ON recordings BEGIN
    INSERT INTO new_pending_recordings VALUES (OLD.id, 1);
END;

-- What format 4 had yet to publish: files, and the departures after a live run that failed.
INSERT INTO new_pending_spans SELECT recording, person, start_s, end_s, 0 FROM tracklets
WHERE recording IN (SELECT id FROM recordings WHERE announced_s < duration_s AND length(path));
INSERT INTO new_pending_spans SELECT recording, person, offset_s, offset_s, 0 FROM events e
WHERE sequence > (SELECT max(sequence) FROM events) - 5000 AND state = 'current'
AND json_extract(body, '$.event') = 'appeared' AND json_extract(body, '$.recording') IS NULL AND NOT EXISTS (
    SELECT * FROM events WHERE +person = e.person AND sequence > e.sequence
    AND json_extract(body, '$.event') = 'left' AND json_extract(body, '$.camera') = json_extract(e.body, '$.camera')
);

-- announced_s is now constant. Earlier formats dealt with the footage before it, which is never announced again.
UPDATE recordings SET announced_s = duration_s + 1 WHERE NOT length(path);
DROP INDEX unannounced_recordings;

-- The latest change to each recording or its tracklets. A search index loads only the changed recordings again.
CREATE TABLE recording_changes (sequence INTEGER PRIMARY KEY AUTOINCREMENT, recording INTEGER NOT NULL UNIQUE);
-- INSERT OR REPLACE would not do here: the triggering statement overrides a trigger's conflict policy.
CREATE TRIGGER tracklet_inserted AFTER INSERT ON tracklets BEGIN
    DELETE FROM recording_changes WHERE recording = new.recording;
    INSERT INTO recording_changes (recording) VALUES (new.recording);
END;
CREATE TRIGGER tracklet_updated AFTER UPDATE OF person, weight, start_s, end_s, embedding ON tracklets BEGIN
    DELETE FROM recording_changes WHERE recording = new.recording;
    INSERT INTO recording_changes (recording) VALUES (new.recording);
END;
CREATE TRIGGER tracklet_deleted AFTER DELETE ON tracklets BEGIN
    DELETE FROM recording_changes WHERE recording = old.recording;
    INSERT INTO recording_changes (recording) VALUES (old.recording);
END;
CREATE TRIGGER recording_updated AFTER UPDATE OF start, camera_offset, threshold ON recordings BEGIN
    DELETE FROM recording_changes WHERE recording = new.id;
    INSERT INTO recording_changes (recording) VALUES (new.id);
END;
