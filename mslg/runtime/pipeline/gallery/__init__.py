"""Queries, corrections, searches and erasure of a gallery, as users request them."""
