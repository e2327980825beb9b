"""The store: immutable artifacts, and numbered manifests that make them visible."""
