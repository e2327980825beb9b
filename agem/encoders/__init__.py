"""Models in the store, and the extractors made from them. torch is imported only when one is needed."""
