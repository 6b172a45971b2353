"""Detector training on annotations, or on pseudo-labels from teacher detectors."""
