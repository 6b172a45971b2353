"""Video input: frames from files, image sequences and live streams, and the metadata of their cameras."""
