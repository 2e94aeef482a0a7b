"""Which tools a conversation is likely to need, or that there is no telling."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from reach_plugins.router.index import Index
from reach_plugins.router.words import terms
from reach_sidecar.api import Message

QUERY_CHARS = 1500
# The best tool must score this, where 1 is a word that no other tool has.
MIN_SCORE = 1.5
# The best tool left out may score this share of it.
MAX_RUNNER_UP = 0.4
# A tool that scores under this share of it has only a stray word in common with the request.
MIN_SHARE = 0.15
# The best tool must have this share of the request's words. Steps that it does not explain may need tools that
# share no word with the request, so a request in steps needs more.
MIN_COVER, MIN_COVER_IN_STEPS = 0.25, 0.45
_STEP = re.compile(r"(?ai)\b(?:and|then|also|after|finally)\b|然后|并|再|最后")


class Shortlist(NamedTuple):
    """`names` is None to keep every tool. `scores` is in order, best first."""

    names: set[str] | None
    why: str
    scores: list[tuple[str, float]]


def _server(name: str) -> str:
    """Frameworks name an MCP server's tools `server__tool`."""
    return name.rpartition("__")[0]


def choose(index: Index, messages: Sequence[Message], candidates: Collection[str], keep: int) -> Shortlist:
    asked = [message.text for message in messages if message.role == "user"] or [""]
    text = "\n".join(asked)
    # What is wanted is said before a pasted document or after it.
    query = terms(text if len(text) <= QUERY_CHARS else f"{text[: QUERY_CHARS // 2]} {text[-QUERY_CHARS // 2 :]}")
    ranked = [(name, score) for name, score in index.ranked(query) if name in candidates]
    best, top = ranked[0] if ranked else ("", 0)
    in_steps = _STEP.search(asked[-1][-QUERY_CHARS:]) is not None
    if top < MIN_SCORE:
        return Shortlist(None, f"the best score, {top:.1f}, is under {MIN_SCORE}", ranked)
    if len(ranked) > keep and ranked[keep][1] > MAX_RUNNER_UP * top:
        return Shortlist(None, f"more than {keep} tools score over {MAX_RUNNER_UP:.0%} of the best", ranked)
    cover, least = index.cover(best, query), MIN_COVER_IN_STEPS if in_steps else MIN_COVER
    if cover < least:
        return Shortlist(None, f"{best} covers {cover:.0%} of the request, which is under {least:.0%}", ranked)
    names = {name for name, score in ranked[:keep] if score >= MIN_SHARE * top}
    # One server's tools are used together, as in load and then analyse.
    for server in {_server(name) for name, _ in ranked[:2]} - {""}:
        if len(siblings := [name for name in candidates if _server(name) == server]) <= 3 * keep:
            names.update(siblings)
    return Shortlist(names, f"{best} stands out, and covers {cover:.0%} of the request", ranked)
