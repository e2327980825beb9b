"""FAISS shards that share one trained template."""
