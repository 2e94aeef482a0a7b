"""Gives a redacted actor its name back, where the policy has that name and the recording's hash key is at hand.

Only the key can tell which name a placeholder stands for, so a recording by itself gives none away.
"""

import hashlib
import re
from pathlib import Path

from reach_sidecar import jsontext
from reach_sidecar.policy import source
from reach_sidecar.policy.load import read_file
from reach_sidecar.recordings import PLACEHOLDER
from reach_sidecar.replay.cases import Suite
from reach_sidecar.secrets import placeholder

_REDACTED = re.compile(rf"({PLACEHOLDER.pattern})(?:@redacted\.invalid)?")
# Where a name may stand in a longer text: in a condition's quotes, or after a prefix such as `user:`.
_INNER = re.compile(r"[^\"']+"), re.compile(r"[\w.%+@-]+")


def is_redacted(actor: str | None) -> bool:
    return bool(PLACEHOLDER.search(actor or ""))


def restore(suite: Suite, policy: Path, hash_key: str) -> int:
    """Changes the cases in place, and returns how many. Raises `PolicyError`."""
    root, texts = source.read(read_file(policy), []), set[str]()
    jsontext.map_leaves(root and root.plain(), lambda leaf: texts.add(jsontext.as_text(leaf)))
    texts |= {inner for text in texts for pattern in _INNER for inner in pattern.findall(text)}
    key = hashlib.sha256(hash_key.encode()).digest()
    names = {placeholder(text, key): text for text in texts if text.isprintable()}
    restored = 0
    for case in suite.cases:
        actor = case.actor and _REDACTED.sub(lambda found: names.get(found[1], found[0]), case.actor)
        case.actor, restored = actor, restored + (actor != case.actor)
    return restored
