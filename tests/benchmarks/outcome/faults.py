"""What goes wrong, and when. A draw depends on the seed, conversation, call and attempt alone, so both sides get it."""

import json
import random
from dataclasses import dataclass

SLOW, DOWN, DOWN_AFTER, BUSY = "slow commit", "503, nothing done", "503 after the commit", "429"
MENDABLE, BROKEN = "malformed, mendable", "malformed, must be asked again"
# Each of the four kinds strikes 5% of its chances. A read has no commit, so it meets only plain 503s and 429s.
RATES = {SLOW: 0.05, DOWN: 0.04, DOWN_AFTER: 0.01, BUSY: 0.05, MENDABLE: 0.025, BROKEN: 0.025}
RETRY_AFTER = "1"


@dataclass(frozen=True)
class Timing:
    """In seconds. The tool code has httpx's default timeout, and the sla gives the sidecar the same."""

    timeout: float = 5.0
    sla: float = 1.0
    slow_commit: float = 7.0


class Faults:
    def __init__(self, seed, rates):
        self.seed, self._rates = seed, rates

    def _draw(self, kinds, *key):
        dice = random.Random(repr((self.seed, *key)))
        weights = [self._rates.get(kind, 0) for kind in kinds]
        return dice.choices([*kinds, None], [*weights, 1 - sum(weights)])[0], dice

    def of_request(self, call, attempt):
        fault, _ = self._draw((SLOW, DOWN, DOWN_AFTER, BUSY), call.key, attempt)
        return fault if call.commits else {SLOW: None, DOWN_AFTER: DOWN}.get(fault, fault)

    def of_proposal(self, call):
        """The fault in the model's first try at a call, and the arguments as it then writes them.

        There is no `"5"` for an integer: frameworks accept that themselves, so it is no fault.
        """
        fault, dice = self._draw((MENDABLE, BROKEN), call.key)
        text = call.function["arguments"]
        if fault == MENDABLE:
            return fault, dice.choice([f"```json\n{text}\n```", json.dumps(text)])
        if fault == BROKEN:
            given = json.loads(text)
            lacking = [json.dumps({key: given[key] for key in given if key != lost}) for lost in call.required[:1]]
            return fault, dice.choice([text.rstrip()[:-1], *lacking])
        return None, text
