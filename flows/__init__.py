"""Prefect flows, their deployments and the arrival watcher: order and wiring only."""
