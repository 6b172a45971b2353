-- From format 2.
ALTER TABLE tracklets ADD COLUMN travel REAL NOT NULL DEFAULT 0;  -- how far it ranges, in its own heights

-- Where it mostly stands, in pixels, so that a region ignored later hides it.
ALTER TABLE tracklets ADD COLUMN x REAL NOT NULL DEFAULT 0;
ALTER TABLE tracklets ADD COLUMN y REAL NOT NULL DEFAULT 0;
UPDATE tracklets SET travel = travel_of(boxes), x = x_of(boxes), y = y_of(boxes);
CREATE INDEX tracklets_by_odds ON tracklets (log_odds);

-- People whom a user has said to differ.
CREATE TABLE different (
    first INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    second INTEGER NOT NULL REFERENCES people ON DELETE CASCADE,
    PRIMARY KEY (first, second)
);
CREATE INDEX different_by_second ON different (second);

-- What `mslg serve` has announced. An event is erased with its tracklet.
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    tracklet INTEGER REFERENCES tracklets ON DELETE CASCADE,
    watched INTEGER,            -- the id that its sighting was last announced with
    added_at REAL NOT NULL,     -- Unix time
    body TEXT NOT NULL          -- JSON
);
CREATE INDEX events_by_tracklet ON events (tracklet);
CREATE TABLE deliveries (consumer TEXT PRIMARY KEY, sequence INTEGER NOT NULL);

ALTER TABLE recordings ADD COLUMN announced_s REAL NOT NULL DEFAULT -1;  -- how far its events are in that table
UPDATE recordings SET announced_s = duration_s;
CREATE INDEX unannounced_recordings ON recordings (id) WHERE announced_s < duration_s AND length(path);
