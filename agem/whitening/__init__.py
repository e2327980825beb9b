"""The linear map between raw descriptors and the vectors that the index holds."""
