"""Does it help? Recorded conversations under seeded faults, without and with a sidecar.

Run as `python -m tests.benchmarks.outcome`. The model is replayed, not live.
"""
