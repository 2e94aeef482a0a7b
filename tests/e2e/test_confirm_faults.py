"""Approvals across a restart and between replicas, and what happens when the store or the plugin fails."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.error import HTTPError

import pytest

from reach_sidecar.refusals import CODES
from reach_sidecar.testing import Sidecar
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.confirming import LARGE, PLACES, WAYS, declare, every_place, over_the_wire, session, unstaffed
from tests.support.valkey import ValkeyServer

TOOLS = declare("refund", LARGE) | declare("bare", LARGE, plugins={"idempotency": False})
# Python runs this as the sidecar starts. Each of these functions then crashes while a file has its name.
SABOTAGE = """
from pathlib import Path
from reach_plugins import confirm

def sabotage(module, name):
    real = getattr(module, name)

    def broken(*arguments):
        if Path(__file__).with_name(name).exists():
            raise RuntimeError("sabotaged")
        return real(*arguments)

    setattr(module, name, broken)

sabotage(confirm, "why_hold")
sabotage(confirm.approvals, "ask")
sabotage(confirm.chat, "edits_for")
"""


@pytest.fixture(scope="module")
def shared():
    with unstaffed(TOOLS) as desk:
        yield desk


def test_approvals_outlive_a_killed_sidecar_in_every_state(shared, reach):
    """One test, so that all the cases share one restart."""
    desk = shared.reset()
    desk.sidecar, asked = reach(desk.policy()), []
    for desk.place in PLACES:
        for number, way in enumerate(WAYS):
            chat, use = desk.chat(way), desk.use(amount=200 + number)
            asked.append((desk.place, chat, use, chat.hold(use)))
    desk.place, headers = "http", session()
    approved, denied, spent = (desk.use(amount=amount) for amount in (701, 702, 703))
    for step, use in (("approve", approved), ("deny", denied), ("approve", spent)):
        desk.decide(step, desk.hold(use, headers))
    assert desk.run(spent, headers) == {"receipt": 1}

    desk.sidecar.kill()
    desk.sidecar.start()

    assert list(desk.waiting()) == [approval for *_, approval in asked]
    assert desk.run(spent, headers) == {"receipt": 1}
    assert desk.run(denied, headers)["error"]["code"] == "denied"
    assert desk.run(approved, headers) == {"receipt": 2}
    for desk.place, chat, use, _ in asked:
        assert chat.user("confirm") == [use]
        assert "receipt" in (result := desk.run(use))
        assert chat.result(result) == []
    assert (desk.runs, desk.model.rejected) == (2 + len(asked), [])


# Two replicas


@pytest.fixture(scope="module")
def cluster(shared):
    with ExitStack() as stack:
        store = stack.enter_context(ValkeyServer())
        starts = [wire.shared_sidecar(shared.policy(), args=["--store", store.url]) for _ in range(2)]
        yield store, [stack.enter_context(start) for start in starts]


@pytest.fixture
def replicas(shared, cluster, place):
    one, other = (copy.copy(shared.reset(place)) for _ in range(2))
    one.sidecar, other.sidecar = cluster[1]
    one.order, one.replies = other.order, other.replies
    return one, other


@every_place
@pytest.mark.parametrize("way", ["anthropic", "previous_response_id"])
@pytest.mark.parametrize("by", ["operator", "chat"])
def test_a_call_held_by_one_replica_is_approved_at_another(replicas, way, by):
    one, other = replicas
    chat, use = one.chat(way), one.use()
    approval = chat.hold(use)
    assert approval in other.waiting()
    if by == "operator":
        other.decide("approve", approval)

    chat.desk = other
    assert chat.user("confirm" if by == "chat" else "Any news?", use) == [use]
    assert one.run(use) == {"receipt": 1}
    chat.desk = one
    assert chat.result({"receipt": 1}) == []
    assert chat.hold(use) != approval


@over_the_wire
@pytest.mark.parametrize("tool", ["refund", "bare"])
def test_replicas_that_race_for_one_approval_make_one_write(replicas, tool):
    one, other = replicas
    headers, use = session(), one.use(tool)
    other.decide("approve", one.hold(use, headers))

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda desk: desk.run(use, headers), replicas * 4))
    assert ({"receipt": 1} in answers, one.runs) == (True, 1)


def test_nothing_is_released_while_the_store_is_down_and_no_approval_is_lost(cluster, replicas):
    desk, headers, requests = replicas[0], session(), []
    for desk.place in ("http", "mcp"):
        requests += [desk.use("refund"), desk.use("bare")]
    for use in requests:
        desk.decide("approve", desk.hold(use, headers))
    desk.place = "local"
    chat = desk.chat()
    approval = chat.hold(desk.use())

    with cluster[0].stopped():
        assert [desk.run(use, headers)["error"]["code"] for use in requests] == ["unavailable"] * 4
        assert chat.fork().user("confirm", desk.use()) == []
        assert (fresh := desk.chat()).open(desk.use()) == []
        assert fresh.text == CODES["unavailable"].en
        with pytest.raises(HTTPError, match="503"):
            desk.decide("approve", approval)
        assert desk.runs == 0

    assert eventually(lambda: "receipt" in desk.run(requests[0], headers))
    assert [desk.run(use, headers) for use in requests[1:]] == [{"receipt": number} for number in (2, 3, 4)]
    assert chat.user("confirm") == [desk.use()]


# A crash in the plugin


@pytest.fixture(scope="module")
def sabotaged(shared, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(SABOTAGE)
    with Sidecar(shared.policy(), env={"PYTHONPATH": str(site)}) as sidecar:
        yield site, sidecar


@pytest.fixture
def desk(shared, sabotaged, place):
    shared.sidecar = sabotaged[1]
    return shared.reset(place)


@pytest.fixture
def fault(sabotaged, function):
    """`touch` it to start the crashes, and `unlink` it to end them."""
    yield (file := sabotaged[0] / function)
    file.unlink(missing_ok=True)


@every_place
@wire.streamed_or_not
@pytest.mark.parametrize("function", ["why_hold", "ask", "edits_for"])
def test_a_crash_in_the_plugin_stops_the_models_call(desk, fault, stream):
    fault.touch()
    chat = desk.chat(stream=stream)
    assert (chat.open(desk.use()), chat.text) == ([], CODES["unavailable"].en)


@over_the_wire
@pytest.mark.parametrize("function", ["why_hold", "ask"])
def test_a_crash_in_the_plugin_stops_a_request_and_leaves_its_approval_unspent(desk, fault):
    headers = session()
    desk.decide("approve", desk.hold(desk.use(), headers))

    fault.touch()
    assert (desk.run(desk.use(), headers)["error"]["code"], desk.runs) == ("unavailable", 0)
    assert desk.sidecar.audit(event="plugin", status="failed", plugin="confirm", session_id=headers["Reach-Session"])
    fault.unlink()
    assert desk.run(desk.use(), headers) == {"receipt": 1}
