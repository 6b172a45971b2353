"""Pipelines that connect decoding, detection, tracking, identity resolution and the gallery."""
