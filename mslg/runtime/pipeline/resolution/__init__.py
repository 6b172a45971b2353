"""The assignment of tracklets to the people in a gallery."""
