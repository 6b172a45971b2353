"""Frames to detections and embeddings. Pixels stop here: tracking receives only `FrameFeatures`."""
