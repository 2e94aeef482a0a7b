"""The store: keys with values that expire, changed in transactions. SQLite and Valkey keep the same contract."""

from reach_sidecar.store.base import FORMAT, Rows, Store, StoreError

__all__ = ["FORMAT", "Rows", "Store", "StoreError"]
