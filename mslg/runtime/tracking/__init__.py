"""Detections and embeddings to tracklets. This package holds no model and reads no frame."""
