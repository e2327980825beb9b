"""Metric learning for AGeM: in full, or the head alone on cached features."""
