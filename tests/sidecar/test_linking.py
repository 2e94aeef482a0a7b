from reach_sidecar.api import Caller, Link, Tool
from reach_sidecar.conversation.linking import Links
from reach_sidecar.conversation.memory import Memory
from reach_sidecar.testing import a_call, a_rig

ORDER = Tool("order", "shop", "write")


async def test_a_call_whose_reply_was_never_sent_does_not_stand_behind_a_retry():
    async with a_rig({}) as rig:
        links = Links(Memory(rig.services.store), rig.clock)
        # The sidecar that had the first died with it, and the agent asked again.
        for session in ("lost", "real"):
            proposed = a_call("order", {"ref": 1}, tool=ORDER, stage="proposed", caller=Caller(session))
            proposed.link = Link(proposed.id, "c", session, "turn", reply=session, prompt="same")
            links.remember(proposed, (), True)
        proposed.receipt.settle(True)

        first, retry = (a_call("order", {"ref": 1}, tool=ORDER) for _ in range(2))
        await links.attach(first)
        await links.attach(retry)
    assert first.link == retry.link == proposed.link
