"""Person detection: detectors, their output formats, and boxes supplied by other tools."""
