"""The console, in real Chromium against a real sidecar."""

import json
import re
import zipfile
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from aiohttp import web
from click.testing import CliRunner
from playwright.sync_api import expect

from reach_sidecar.cli import main
from reach_sidecar.testing import Say, ScriptedModel, Server, Use
from tests.support import needs, wire
from tests.support.browser import chromium, tab
from tests.support.installing import uv

expect.set_options(timeout=20_000)
STATIC = needs.ROOT / "plugins" / "reach_plugins" / "console" / "static"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
VIEWS = {
    "Live calls": "No calls yet",
    "Sessions": "No sessions yet",
    "Tool health": "No tool calls in this window",
    "Breakers": "No breaker has seen a call yet",
    "Approvals": "No call is waiting",
    "Unknown writes": "Every write is accounted for",
    "Jobs": "No jobs",
    "Shadow mode": "Nothing would have changed",
}
DIGITS = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^[0-9]+$"}}}
TOOLS = {
    "get_order": {"http": "GET /orders/{id}", "effect": "read", "parameters": DIGITS},
    "refund": {"http": "POST /refunds", "effect": "write", "risk": ["money"]},
    "ship": {"http": "POST /shipments", "effect": "write"},
    "cancel": {"http": "POST /cancel", "effect": "write", "risk": ["irreversible"], "mode": "shadow"},
    "start_export": {"http": "POST /exports"},
    "export_status": {"http": "GET /exports/{id}"},
}
EXPORT = {
    "description": "Exports the orders.",
    "parameters": {"type": "object"},
    "job": {
        "submit": {"tool": "start_export"},
        "id": "data.id",
        "poll": {"tool": "export_status", "args": {"id": "job"}},
        "every": "50ms",
        "done": "data.id == '1'",
    },
}


class Scene:
    """A sidecar between a scripted model and a shop, and a browser's tab."""

    status = 200

    def __init__(self, reach, running, page):
        self.page, self.shop, self.model = page, running(Server(self._serve)), running(ScriptedModel([]))
        plugins = {"retry": False, "breaker": {"window": 4}}
        routes = wire.route("model", "llm", self.model.url), wire.route("shop", "http", self.shop.url, plugins=plugins)
        tools = {name: {"route": "shop", **tool} for name, tool in TOOLS.items()} | {"export": EXPORT}
        self.sidecar = reach(wire.policy(*routes, tools=tools))

    async def _serve(self, request):
        return web.json_response({"id": "1"}, status=self.status)

    def call(self, path, body=None, session="s1"):
        return wire.send(f"{self.sidecar.url}/shop/{path}", body, wire.JSON | {"Reach-Session": session})

    def turn(self, *replies, session="s1"):
        self.model.play(replies)
        tools = [{"type": "function", "function": {"name": "get_order", "parameters": DIGITS}}]
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}], "tools": tools}
        wire.send(f"{self.sidecar.url}/model/v1/chat/completions", body, wire.JSON | {"Reach-Session": session})

    def open(self, view="Live calls"):
        self.page.goto(command(self.sidecar).stdout.strip())
        expect(self.page.locator("#connection")).to_have_text("Connected")
        return self.go(view)

    def go(self, view):
        self.page.get_by_role("navigation").get_by_role("link", name=view).click()
        expect(self.page.locator("#title")).to_have_text(view)
        return self.page


def command(sidecar, *more):
    where = ["--admin", sidecar.admin_url.removeprefix("http://"), "--state", str(sidecar.state)]
    return CliRunner().invoke(main, ["console", *where, *more])


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def scene(browser, reach):
    """Every test also shows that the page logs no error, asks no other origin, and puts the token in no URL."""
    with ExitStack() as stack:
        scene = Scene(reach, stack.enter_context, page := stack.enter_context(tab(browser)))
        scene.tolerated = None
        yield scene
        assert [error for error in page.errors if not (scene.tolerated and re.search(scene.tolerated, error))] == []
        token = (scene.sidecar.state / "admin.token").read_text().strip()
        for request in page.asked:
            assert request.url.startswith(scene.sidecar.admin_url + "/")
            assert token not in request.url.partition("#")[0]
        assert page.context.cookies() == []


def test_the_link_opens_it_and_each_empty_view_says_so(scene):
    page = scene.open()
    for view, words in VIEWS.items():
        expect(scene.go(view).get_by_role("heading", name=words)).to_be_visible()
    page.reload()
    expect(page.locator("#connection")).to_have_text("Connected")
    for _ in VIEWS:
        assert "token" not in page.url
        page.go_back()


def test_nothing_is_shown_without_the_token(scene):
    page, admin, scene.tolerated = scene.page, scene.sidecar.admin_url, "401"
    scene.call("orders/1")
    page.goto(admin)
    page.get_by_label("Admin token").fill("wrong 令牌")
    page.keyboard.press("Enter")
    expect(page.get_by_text("did not accept that token")).to_be_visible()
    assert "get_order" not in page.content()
    assert {wire.send(f"{admin}/api/{path}").status for path in ("events", "breakers")} == {401}

    page.get_by_label("Admin token").fill((scene.sidecar.state / "admin.token").read_text())
    page.keyboard.press("Enter")
    expect(button(page, "get_order")).to_be_visible()
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert "get_order" not in page.content()


def test_an_approved_call_runs_and_a_denied_one_does_not(scene):
    assert [scene.call("refunds", {"amount": amount}).status for amount in (500, 900)] == [428, 428]
    page = scene.open("Approvals")
    first, second = page.get_by_role("article").all()
    button(first, "Approve").click()
    expect(first).to_contain_text("Enter your name first")
    page.keyboard.type("on-call")
    button(first, "Approve").click()
    button(second, "Deny").click()
    expect(first).to_contain_text("Approved by on-call")
    expect(second).to_contain_text("Denied by on-call")

    assert [scene.call("refunds", {"amount": amount}).status for amount in (500, 900)] == [200, 403]
    assert [request.json() for request in scene.shop.requests] == [{"amount": 500}]
    assert scene.sidecar.audit(event="approval", status="approved")[0]["details"]["by"] == "on-call"
    button(page, "Clear finished").click()
    expect(page.get_by_text("No call is waiting")).to_be_visible()


@pytest.mark.parametrize(
    ("label", "outcome", "sends"), [("It was done", "done", 1), ("It was not done", "not_done", 2)]
)
def test_an_unknown_write_is_settled(scene, label, outcome, sends):
    scene.status = 503
    scene.call("shipments", {"order": 1})
    scene.status, page = 200, scene.open("Unknown writes")
    page.get_by_label("Deciding as").fill("on-call")
    button(page, label).click()
    expect(page.get_by_role("article")).to_contain_text("Settled as")

    scene.call("shipments", {"order": 1})
    assert len(scene.shop.requests) == sends
    assert scene.sidecar.audit(event="write")[0]["details"] == {"outcome": outcome, "by": "on-call"}


def test_a_refresh_moves_no_button_and_keeps_the_focus(scene):
    ids = [scene.call("refunds", {"amount": amount}).json()["data"]["id"] for amount in (1, 2)]
    cards = scene.open("Approvals").get_by_role("article")
    (approve := button(cards.nth(1), "Approve")).focus()
    place = approve.bounding_box()

    scene.sidecar.admin(f"/api/approvals/{ids[0]}/deny", {})
    scene.call("refunds", {"amount": 3})
    expect(cards).to_have_count(3)
    expect(cards.first).to_contain_text("No longer waiting")
    expect(approve).to_be_focused()
    assert approve.bounding_box() == place


def test_a_decision_that_is_refused_says_why(scene):
    scene.tolerated, held = "409", scene.call("refunds", {"amount": 1}).json()["data"]["id"]
    page = scene.open("Approvals")
    page.get_by_label("Deciding as").fill("on-call")

    def another_is_quicker(route):
        scene.sidecar.admin(f"/api/approvals/{held}/deny", {})
        route.continue_()

    page.route("**/approve", another_is_quicker)
    button(page, "Approve").click()
    expect(page.get_by_role("article")).to_contain_text("Not recorded: this approval is already denied")


def test_arguments_are_shown_as_text_and_exactly(scene):
    note = json.dumps(f"{MARKUP} pay\u202eevil\u200b\n\ud800")
    body = f'{{"note": {note}, "order": 123456789012345678, "rate": 0.10000000000000000001, "odd": NaN}}'
    scene.call("refunds", body.encode())
    arguments = scene.open("Approvals").locator("article pre")
    expect(arguments).to_have_text(
        f'{{ "note": "{MARKUP} payU+202EevilU+200B\\n\\ud800", '
        '"order": 123456789012345678, "rate": 0.10000000000000000001, "odd": NaN }'
    )
    expect(arguments.locator("img, b")).to_have_count(0)


def test_markup_in_a_tool_name_or_a_session_is_text(scene):
    scene.turn(Use(MARKUP), Say("Sorry."), session=(session := f"{MARKUP}/#%"))
    page = scene.open()
    button(page, MARKUP).click()
    expect(page.get_by_role("dialog").get_by_role("heading")).to_contain_text(MARKUP)
    page.get_by_role("dialog").get_by_role("link", name=session).click()
    expect(page.locator("#title")).to_have_text(f"Session {session}")
    expect(page.locator("#view li", has_text="Model's call")).to_contain_text(MARKUP)
    scene.go("Tool health").get_by_role("link", name=MARKUP).click()
    expect(page.locator("#title")).to_contain_text(MARKUP)
    expect(page.locator("main img, dialog img")).to_have_count(0)


def test_live_calls_are_filtered_paused_and_opened(scene):
    scene.turn(Use("get_order", {"id": "7"}))
    scene.call("orders/7")
    page = scene.open()
    scene.call("orders/seven", session="s2")
    expect(rows := page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Filter").fill("S2 refused")
    expect(rows).to_have_count(1)
    page.get_by_label("Filter").fill("")

    button(page, "Pause").click()
    scene.call("refunds", {"amount": 1})
    expect(page.locator("#count-approvals")).to_have_text("1")
    expect(rows).to_have_count(2)
    button(page, "Resume").click()
    expect(rows).to_have_count(3)

    button(rows.last, "get_order").press("Enter")
    expect((story := page.get_by_role("dialog")).locator("li b")).to_have_text(["Model's call", "Request"])
    story.get_by_text("Audit line").last.click()
    expect(story.get_by_text('"http_status"')).to_be_visible()
    story.get_by_role("link", name="s1").click()
    expect(page.locator("#view li b")).to_contain_text(["Model turn", "Model's call", "Request"])


def test_health_breakers_jobs_and_shadow_show_what_happened(scene):
    wire.send(f"{scene.sidecar.url}/_reach/tools/export", {}, wire.JSON)
    scene.call("cancel", {"order": 1})
    scene.turn(Use("get_order", {"id": "seven"}), Use("get_order", {"id": "7"}))
    for scene.status in (200, 503, 503, 503):
        scene.call("orders/8")
    scene.sidecar.audit(event="breaker")

    page = scene.open("Tool health")
    page.get_by_role("link", name="get_order").click()
    expect(page.locator(".tile strong")).to_have_text(["4", "25%", re.compile("s$"), "16.7%"])
    expect(page.get_by_role("figure")).to_have_count(4)
    expect(page.locator("#window")).to_contain_text(re.compile(r"\d to .*events from this sidecar"))
    expect(scene.go("Breakers").get_by_role("row", name="shop")).to_contain_text("open")
    expect(scene.go("Jobs").get_by_role("row", name="export")).to_contain_text("done")
    expect(scene.go("Shadow mode").get_by_role("row", name="cancel")).to_contain_text("Held for approval")

    page.set_viewport_size({"width": 380, "height": 700})
    for view in VIEWS:
        assert scene.go(view).evaluate("document.documentElement.scrollWidth") <= 380, view


def test_it_says_when_the_sidecar_is_gone_and_goes_on_after_a_restart(scene):
    scene.tolerated = "net::ERR_"
    scene.call("orders/1")
    expect(rows := scene.open().locator("tbody tr")).to_have_count(1)
    scene.sidecar.stop()
    expect(scene.page.get_by_role("alert")).to_contain_text("does not answer")

    scene.page.context.set_offline(True)  # So that the new process is past the old cursor when it is first asked.
    scene.sidecar.start()
    scene.call("orders/2")
    scene.sidecar.audit(at_least=2, event="result")
    scene.call("orders/3")
    scene.page.context.set_offline(False)
    expect(rows).to_have_count(3)
    expect(scene.page.locator("#connection")).to_have_text("Connected")


def test_the_page_keeps_a_bounded_number_of_events(scene):
    scene.call("orders/1")
    scene.sidecar.audit(event="result")
    answer = json.loads(scene.sidecar.admin("/api/events"))
    flood = answer | {"cursor": 25_000, "events": answer["events"] * 25_000}
    scene.page.route("**/events?after=0", lambda route: route.fulfill(json=flood))
    page = scene.open()
    expect(page.locator("#window")).to_contain_text("20,000 events")
    expect(page.locator("tbody tr")).to_have_count(200)


class TestWithoutABrowser:
    @pytest.fixture(scope="class")
    @staticmethod
    def sidecar():
        with Server(_ok) as shop:
            policy = wire.policy(wire.route("shop", "http", shop.url))
            with wire.shared_sidecar(policy) as sidecar:
                yield sidecar

    def test_the_shell_is_locked_down_and_serves_only_its_own_files(self, sidecar):
        headers = wire.send(f"{sidecar.admin_url}/console/").headers
        for rule in ("default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"):
            assert rule in headers["Content-Security-Policy"]
        for name in ("missing.js", quote("../shell.py", safe="")):
            assert wire.send(f"{sidecar.admin_url}/console/{name}").status in (401, 404)

    def test_a_cursor_gives_each_line_once(self, sidecar):
        cursor = 0
        for count in (1, 2):
            wire.send(f"{sidecar.url}/shop/thing")
            lines = sidecar.audit(at_least=count)
            answer = json.loads(sidecar.admin(f"/api/events?after={cursor}"))
            assert answer["events"] == lines[-1:]
            cursor = answer["cursor"]

    @pytest.mark.parametrize("after", ["-1", "soon", "9" * 30])
    def test_a_bad_cursor_is_refused(self, sidecar, after):
        with pytest.raises(OSError, match="400"):
            sidecar.admin(f"/api/events?after={after}")

    def test_the_command_prints_json_or_one_line_of_error(self, sidecar, monkeypatch):
        assert json.loads(command(sidecar, "--json").stdout)["url"].startswith(f"{sidecar.admin_url}/console/#token=")
        monkeypatch.setenv("REACH_ADMIN_TOKEN", "wrong")
        done = command(sidecar)
        assert (done.exit_code, done.output) == (1, "Error: the admin token was not accepted\n")

    def test_a_wheel_has_the_files(self, tmp_path):
        uv("build", "--wheel", "--out-dir", tmp_path, needs.ROOT)
        with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
            packed = {name.rpartition("/")[2] for name in wheel.namelist() if "/console/static/" in name}
        assert packed == {file.name for file in STATIC.iterdir()}


async def _ok(request):
    return web.Response(text="ok")
