"""The event stream: it keeps the gallery's event log consistent with the events that its tracklets imply."""
