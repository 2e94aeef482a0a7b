"""The files in policies/, as they are shipped but for their upstreams, against mocks of the APIs they describe."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import yaml

from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.needs import ROOT
from tests.support.writes import unique

POLICIES = ROOT / "policies"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class Example:
    def __init__(self, sidecar, model, api, tools):
        self.sidecar, self.model, self.api = sidecar, model, api
        self._tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in tools]

    def start(self, *answers):
        self.api.play(*(each if callable(each) else wire.whole(each) for each in answers))
        self._history = [{"role": "user", "content": f"Please see to {unique()}."}]

    def model_calls(self, tool, **arguments):
        """The conversation's next turn. Returns the calls that reach the agent."""
        self.model.play([Use(tool, arguments), Say("Done.")])
        request = {"model": "scripted", "messages": self._history, "tools": self._tools}
        message = wire.send(f"{self.sidecar.url}/openai/v1/chat/completions", request).json()["choices"][0]["message"]
        calls = message.get("tool_calls", [])
        self._history += [message, *({"role": "tool", "tool_call_id": call["id"], "content": "{}"} for call in calls)]
        return calls

    def send(self, path, body=None, headers=None):
        return wire.send(self.sidecar.url + path, body, headers)

    def unknown(self):
        return len(json.loads(self.sidecar.admin("/api/writes?state=unknown")))


@contextmanager
def example(name):
    text = (POLICIES / f"{name}.yaml").read_text()
    with ScriptedModel([]) as model, wire.Upstream() as api:
        text = re.sub(r"(?<=upstream: )https://([^/\s]+)", lambda at: (model if "openai" in at[1] else api).url, text)
        loaded = yaml.safe_load(text)
        assert all(route["upstream"].startswith("http://127.0.0.1:") for route in loaded["routes"])
        with wire.shared_sidecar(text) as sidecar:
            yield Example(sidecar, model, api, loaded["tools"])


def example_fixture(name):
    @pytest.fixture(scope="module", name=name)
    def fixture():
        with example(name) as started:
            yield started

    return fixture


_shop, _stripe, _graphql, _slack = map(example_fixture, ["shop", "stripe", "graphql", "slack"])


@pytest.mark.parametrize("name", ["shop", "stripe", "graphql", "slack"])
def test_each_file_passes_the_check_as_it_is(name):
    command = [sys.executable, "-m", "reach_sidecar", "check", POLICIES / f"{name}.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


# The shop


def test_shop_refuses_an_order_id_of_the_wrong_form(shop):
    shop.start()
    assert shop.send("/shop/orders/abc123").refusal == (422, "invalid_arguments")
    assert not shop.api.requests


def test_shop_caches_an_order_until_its_one_refund_and_audits_the_change(shop):
    def orders(request):
        refunded = any(each.method == "POST" for each in shop.api.requests)
        wire.whole({"status": "refunded" if refunded else "paid"})(request)

    shop.start(orders)
    refund = {"order_id": "1" * 18, "amount": 40}
    path = f"/shop/orders/{refund['order_id']}"
    assert [shop.send(path).refusal for _ in range(2)] == [(200, None), (200, "cached")]
    shop.model_calls("refund", **refund)
    assert [shop.send("/shop/refunds", refund).refusal for _ in range(2)] == [(200, None), (200, "replayed")]
    assert shop.send(path).json() == {"status": "refunded"}
    assert [each.target for each in shop.api.requests if each.method == "POST"] == ["/api/refunds"]
    [change] = shop.sidecar.audit(event="change")
    assert change["params"] == refund
    assert change["before_after"] == {
        "before": {"status": "paid"},
        "after": {"status": "refunded"},
        "changed": ["status"],
    }


def test_shop_stops_a_second_copy_of_an_email(shop):
    shop.start()
    assert [len(shop.model_calls("send_email", to="ada@example.com")) for _ in range(2)] == [1, 0]


# Stripe


def refund_asked_for(stripe, payment):
    stripe.model_calls("create_refund", payment_id=payment, amount=500, ticket="T-1", explanation="It came broken.")


def refund(stripe, payment, amount=500, key=None):
    form = urlencode({"payment_intent": payment, "amount": amount, "metadata[ticket]": "T-1"}).encode()
    return stripe.send("/stripe/v1/refunds", form, FORM | {"Idempotency-Key": key or unique()})


def test_stripe_refunds_once_though_every_try_has_a_new_key(stripe):
    stripe.start({"id": "re_1"}, {"id": "re_2"})
    refund_asked_for(stripe, payment := f"pi_{unique()}")
    replies = [refund(stripe, payment), refund(stripe, payment)]
    refund_asked_for(stripe, payment)
    replies.append(refund(stripe, payment))
    assert [reply.json() for reply in replies] == [{"id": "re_1"}] * 3
    [sent] = stripe.api.requests
    assert sent.body == f"payment_intent={payment}&amount=500&metadata%5Bticket%5D=T-1".encode()


def test_stripe_is_sent_an_unanswered_refund_again_under_the_same_key(stripe):
    stripe.start(wire.hang_up, {"id": "re_1"})
    assert refund(stripe, f"pi_{unique()}", key=(key := unique())).json() == {"id": "re_1"}
    assert [each.headers["Idempotency-Key"] for each in stripe.api.requests] == [key, key]


def test_stripe_declining_a_refund_leaves_it_free_to_be_tried_again(stripe):
    stripe.start(wire.whole({"error": {"code": "insufficient_funds"}}, status="402 Payment Required"), {"id": "re_1"})
    refund_asked_for(stripe, payment := f"pi_{unique()}")
    assert [refund(stripe, payment).refusal for _ in range(2)] == [(402, None), (200, None)]


def test_stripe_is_not_sent_a_form_with_a_negative_amount(stripe):
    stripe.start()
    assert refund(stripe, "pi_1", amount=-5).refusal == (422, "invalid_arguments")
    assert not stripe.api.requests


# GraphQL

CREATED = {"data": {"createIssue": {"id": "I-1"}}}


def get_issue(graphql, issue):
    query = "query GetIssue($id: ID!) { issue(id: $id) { title } }"
    return graphql.send("/tracker/graphql", {"operationName": "GetIssue", "query": query, "variables": {"id": issue}})


def creation(title):
    query = "mutation CreateIssue($input: IssueInput!) { createIssue(input: $input) { id } }"
    return {"operationName": "CreateIssue", "query": query, "variables": {"input": {"title": title, "teamId": "ops"}}}


def create_twice(graphql):
    graphql.model_calls("create_issue", title=(title := unique()), team="ops")
    return [graphql.send("/tracker/graphql", creation(title)) for _ in range(2)]


def test_graphql_runs_a_repeated_mutation_once(graphql):
    graphql.start(CREATED)
    assert [reply.refusal for reply in create_twice(graphql)] == [(200, None), (200, "replayed")]
    assert len(graphql.api.requests) == 1


def test_graphql_caches_each_query_by_its_variables_until_a_mutation(graphql):
    graphql.start({"data": {}})
    one, other = unique(), unique()
    assert [get_issue(graphql, issue).refusal[1] for issue in (one, one, other)] == [None, "cached", None]
    graphql.send("/tracker/graphql", creation(unique()))
    assert get_issue(graphql, one).refusal == (200, None)


def test_graphql_rejecting_a_mutation_leaves_it_free_to_be_tried_again(graphql):
    graphql.start({"errors": [{"message": "Not signed in."}]}, CREATED)
    assert create_twice(graphql)[1].json() == CREATED


def test_graphql_failing_inside_a_mutation_leaves_it_unknown(graphql):
    graphql.start({"data": None, "errors": [{"message": "The notifier is down."}]}, CREATED)
    before = graphql.unknown()
    assert create_twice(graphql)[1].refusal == (504, "outcome_unknown")
    assert (len(graphql.api.requests), graphql.unknown()) == (1, before + 1)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (creation(""), "invalid_arguments"),
        ([creation("a"), creation("b")], "invalid_arguments"),
        ({"query": "mutation { deleteIssue(id: 1) }"}, "forbidden"),
    ],
    ids=["an empty title", "a batch", "an undeclared operation"],
)
def test_graphql_is_not_sent(graphql, body, code):
    graphql.start()
    assert (graphql.send("/tracker/graphql", body).refusal[1], graphql.api.requests) == (code, [])


# Slack

POSTED = {"ok": True, "ts": "1700000000.000100"}


def failure(error):
    return {"ok": False, "error": error}


def post_twice(slack):
    slack.model_calls("post_message", channel="C1", message=(text := unique()))
    return [slack.send("/slack/chat.postMessage", {"channel": "C1", "text": text}) for _ in range(2)]


def test_slack_gets_a_repeated_message_once(slack):
    slack.start(POSTED)
    assert [reply.json() for reply in post_twice(slack)] == [POSTED] * 2
    assert [each.target for each in slack.api.requests] == ["/api/chat.postMessage"]


def test_slack_refusing_inside_a_200_is_passed_on_and_not_replayed(slack):
    slack.start(failure("not_in_channel"), POSTED)
    assert [reply.json() for reply in post_twice(slack)] == [failure("not_in_channel"), POSTED]


def test_slack_failing_part_way_leaves_the_message_unknown(slack):
    slack.start(failure("fatal_error"), POSTED)
    before = slack.unknown()
    assert post_twice(slack)[1].refusal == (504, "outcome_unknown")
    assert (len(slack.api.requests), slack.unknown()) == (1, before + 1)


def test_slack_is_asked_again_for_a_read_that_it_could_not_serve(slack):
    slack.start(failure("service_unavailable"), {"ok": True})
    assert slack.send(f"/slack/conversations.history?channel={unique()}").json() == {"ok": True}


def test_slack_business_errors_are_not_cached_and_never_open_the_breaker(slack):
    slack.start(failure("channel_not_found"))
    assert {slack.send("/slack/conversations.history?channel=C0").refusal for _ in range(30)} == {(200, None)}
    assert len(slack.api.requests) == 30
