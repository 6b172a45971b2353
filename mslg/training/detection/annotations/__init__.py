"""Readers of manually drawn boxes for detector training: MOTChallenge, COCO and YOLO."""
