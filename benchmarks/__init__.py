"""Speed and accuracy, each as a ratio or a table from one run. Run them as `python -m benchmarks.NAME`."""
