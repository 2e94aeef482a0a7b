"""The stated limits, and the two errors for input that cannot be inspected."""

MIB = 1 << 20
BODY_BYTES = 32 * MIB
HEADER_BYTES = 64 * 1024
HEADER_COUNT = 256
NESTING = 128
# Three bytes of JSON can take seventy of memory, so a limit on bytes is not enough.
JSON_VALUES = 1_000_000
SCHEMA_BYTES = MIB
POLICY_BYTES = 16 * MIB
POLICY_VALUES = 1_000_000
STEPS = 100
# Requests to the model for one turn: the first, and one after each of six rounds of calls.
ROUNDS = 7


class Unreadable(ValueError):
    """Input that we cannot be sure of reading as its receiver would. The message holds none of its values."""


class TooLarge(Unreadable):
    def __init__(self, what: str, limit: int = BODY_BYTES) -> None:
        super().__init__(f"{what} is over the limit of {limit // MIB} MiB")


class TooMany(TooLarge):
    """Past a limit on a count, where `TooLarge` is past one on bytes."""

    def __init__(self, most: int, things: str) -> None:
        Unreadable.__init__(self, f"it holds more than {most:,} {things}")
