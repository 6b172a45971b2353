"""List the entries into a zone around the signpost, and count the crossings of a line on the road.

    python examples/zones.py

The regions are defined in `site.toml`, next to this file. It writes `zones-results/` to the working directory.
"""

import csv
from collections import Counter
from pathlib import Path

import mslg

site = Path(__file__).with_name("site.toml")
mslg.reid(mslg.SAMPLE_VIDEO, "zones-results", site=site, camera="crossing", start="2027-01-04T09:00")

with Path("zones-results/events.csv").open(encoding="utf-8", newline="") as file:
    events = list(csv.DictReader(file))
for event in events:
    if event["event"] == "entered":
        print(f"{event['time']}: person {event['identity']} entered {event['place']}")
crossings = Counter(event["direction"] for event in events if event["event"] == "crossed")
for direction, count in sorted(crossings.items()):
    print(f"{count} crossed the road going {direction}")
