"""Querying a snapshot, and re-ranking what comes back."""
