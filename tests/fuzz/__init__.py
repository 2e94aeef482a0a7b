"""Fuzzing of the parsers: `python -m tests.fuzz [TARGET] --seconds N`.

A target is a module with `SEEDS`, `WORDS` for the fuzzer's dictionary, and `check(data)`, which asserts properties.
"""

from importlib import import_module

TARGETS = ["framing", "streams", "paths", "bodies", "mending", "trimming", "policies", "queries"]


def target(name):
    return import_module(f"tests.fuzz.{name}")
