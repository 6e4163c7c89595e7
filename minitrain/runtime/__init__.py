"""The process around a run: ranks, devices, signals, logs and the dump folder."""
