"""Video files to stored tracklets, on this machine or on a cluster."""
