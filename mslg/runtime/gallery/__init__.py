"""The storage layer of a gallery. It contains all SQL and migrations, and no policy."""
