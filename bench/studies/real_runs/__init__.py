"""These modules set `predict` beside step times that other people measured on real GPU clusters."""
