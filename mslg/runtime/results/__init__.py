"""Result files: CSV tables, MOTChallenge tracks, the HTML report, annotated videos and clips."""
