"""Frame-by-frame tracking, for live cameras and for programs that supply their own frames."""
