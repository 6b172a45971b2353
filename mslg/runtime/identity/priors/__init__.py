"""Evidence other than appearance: motion, position and camera transitions."""
