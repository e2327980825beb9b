"""AGeM on ResNets and vision transformers."""
