"""One module for each stage: read from the store, call the library, write to the store."""
