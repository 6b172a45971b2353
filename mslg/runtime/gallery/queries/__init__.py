"""Read-only queries for people and their sightings."""
