"""Tuning for CPUs. It changes speed and memory, and no result beyond the order of sums."""
