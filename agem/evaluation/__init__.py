"""Benchmarks, the audit of the real index, and the gate."""
