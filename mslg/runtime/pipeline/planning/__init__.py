"""The work that each input file needs: full indexing, incremental indexing or none."""
