"""Index a recorder's archive, add a second day, and query the people by date.

    python examples/archive.py

It writes `nvr/`, `people.db` and `tuesday/` to the working directory. Every video is a copy of the sample clip.
"""

import shutil
from pathlib import Path

import mslg


def add_recording(name):
    """Copy the sample clip to `nvr/name`. The directory gives the camera, and the file name gives the start time."""
    file = Path("nvr", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(mslg.SAMPLE_VIDEO, file)


add_recording("door/2027-01-04_09-00-00.mp4")
monday_result = mslg.reid("nvr", gallery="people.db")
print(f"Monday: {len(monday_result.people)} people")

# Repeating the call indexes only new footage, so it can run every minute.
add_recording("hall/2027-01-05_14-30-00.mp4")
result = mslg.reid("nvr", gallery="people.db")
for message in result.failures + result.warnings:
    print(message)

with mslg.Gallery("people.db") as gallery:
    monday_identities = {person.identity for person in gallery.people(until="2027-01-04")}
    for person in gallery.people(since="2027-01-05", until="2027-01-05"):
        first_sighting = person.sightings[0]
        status = "returned" if person.identity in monday_identities else "is new"
        print(
            f"Tuesday: person {person.identity} {status}, on {first_sighting.camera} at {first_sighting.start:%H:%M:%S}"
        )
    gallery.report("tuesday", since="2027-01-05", until="2027-01-05")
