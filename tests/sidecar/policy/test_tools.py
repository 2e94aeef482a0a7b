"""What `reach check` says of the tools that the sidecar carries out. `# <-` marks the line that it must name."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.load import load
from reach_sidecar.policy.source import PolicyError

CATALOGUE = Catalogue.installed()
HEAD = """\
version: 1
routes:
  - {name: api, upstream: "https://api.test"}
  - {name: server, kind: mcp, upstream: "https://mcp.test"}
x-door: &door {route: api, description: A tool., parameters: {type: object}}
tools:
  get: {<<: *door, http: GET /get}
  put: {<<: *door, http: POST /put}
  inside: {effect: read}
  vague: {route: server}
  "glob_*": {route: server, effect: read}
"""
FLOW = "flow:\n  steps:\n    one: {tool: get}\n"
REST = "find:\n  route: api\n  parameters: {properties: {q: {}}}\n  rest:\n"


def ten_steps(tool):
    return json.dumps({"steps": {f"s{n}": {"tool": tool} for n in range(10)}})


FAULTS = {
    "it reads `steps`, so name the steps": FLOW + "    two: {tool: get, args: {all: steps}}  # <-",
    "args must be a mapping": FLOW + "    two: {tool: get, args: [1]}  # <-",
    "strict needs id; add it to args": FLOW + "    two: {tool: strict, args: {idd: 1}}  # <-\n"
    "strict: {route: api, http: GET /strict, parameters: {required: [id]}}",
    "write as in double(args.n) * 2.0": FLOW + "    two: {tool: get, args: {n: args.n * 100}}  # <-\n"
    "  parameters: {properties: {n: {type: number}}}",
    "steps.two: it needs on, which is no step; use one of: one, two": FLOW + "    two: {tool: get, after: [on]}  # <-",
    "steps.two: it needs won": FLOW + "    two: {tool: get, args: {id: steps.won.id}}  # <-",
    "two -> two": FLOW + "    two: {tool: get, after: [two]}  # <-",
    "two -> three -> two": FLOW + "    two: {tool: get, after: [three]}  # <-\n    three: {tool: get, args: steps.two}",
    "uses gett, which is not declared; did you mean get?": FLOW + "    two:\n      tool: gett  # <-",
    "uses glob_one, which is not declared": FLOW + "    two: {tool: glob_one}  # <-",
    "uses inside, which runs inside the agent": FLOW + "    two: {tool: inside}  # <-",
    "uses vague, which may write": FLOW + "    two: {tool: vague}  # <-",
    "flow -> flow": FLOW + "    two: {tool: flow}  # <-",
    "flow -> back -> flow": FLOW + "    two: {tool: back}  # <-\nback: {steps: {one: {tool: flow}}}",
    "letters, digits and underscores": FLOW + "    step-2: {tool: get}  # <-",
    "has no key afterr; did you mean after?": FLOW + "    two: {tool: get, afterr: [one]}  # <-",
    "two needs tool": FLOW + "    two: {args: {}}  # <-",
    "not a valid CEL expression": FLOW + "    two:\n      tool: get\n      args:\n        text: hello  # <-",
    "args.idd is not among": FLOW
    + "    two: {tool: get, args: {id: args.idd}}  # <-\n  parameters: {properties: {id: {}}}",
    "cannot be a read, since put is not": FLOW + "    two: {tool: put}  # <-\n  effect: read",
    "takes no route": FLOW + "  route: api  # <-",
    "give a schema": FLOW + "  parameters: true  # <-",
    "put the cache on the tools that it uses": FLOW + "  plugins: {cache: true}  # <-",
    "give at least one step": "flow:\n  steps: {}  # <-",
    "give flow_* an exact name": '"flow_*":  # <-\n  steps: {one: {tool: get}}',
    "more than 100 steps": f"ten: {ten_steps('get')}\nflow: {ten_steps('ten')}  # <-",
    "name one with route:": "find:  # <-\n  rest: {http: GET /find}",
    "sends over a route of kind http or llm": "find:  # <-\n  route: server\n  rest: {http: GET /find}",
    "takes no http": "find:\n  route: api\n  http: GET /find  # <-\n  rest: {http: GET /find}",
    "keep one of rest and workflow": "find:  # <-\n  route: api\n  rest: {http: GET /a}\n  steps: {one: {tool: get}}",
    "/find has no such parameter": REST + "    http: GET /find\n    path:\n      id: args.q  # <-",
    "cannot set a header": REST + "    http: GET /find\n    headers:\n      Host: args.q  # <-",
    "for text, write \"'2022-06-28'\"": REST + "    http: GET /find\n    headers: {Version: 2022-06-28}  # <-",
    "args.id is not among the tool's parameters; use one of: q": REST[:-1] + "  # <-\n    http: GET /find/{id}",
    "args.qq is not among": REST[:-1] + "  # <-\n    http: GET /find\n    data: args.qq",
    "it may use args": REST + "    http: GET /find\n    query: {q: body.q}  # <-",
    "only a read is run without the agent": "a:\n  <<: *door\n  http: POST /a\n  offer: true  # <-",
    "give flow `effect: read`": FLOW + "    two: {tool: put}\n  description: Both.\n  offer: true  # <-",
    "the model needs a description": "a:\n  route: api\n  http: GET /a\n  offer: true  # <-",
    "rename the tool": "shop.find: {<<: *door, http: GET /a, offer: true}  # <-",
    "after names gett": "a: {<<: *door, http: GET /a, offer: {after: [gett]}}  # <-",
    "after names put": "a: {<<: *door, http: GET /a, offer: {after: [put]}}  # <-",
    "a -> a": "a: {<<: *door, http: GET /a, offer: {after: [a]}}  # <-",
    "a -> c -> b -> a": "\n".join(
        f"{name}: {{<<: *door, http: GET /{name}, offer: {{after: [{after}]}}}}" for name, after in ("ab", "bc", "ca")
    )
    + "  # <-",
}


def with_tools(tools):
    return HEAD + textwrap.indent(tools, "  ") + "\n"


def loaded(tools):
    return load(with_tools(tools).encode(), Path("p.yaml"), CATALOGUE)


def marked(tools):
    return next(number for number, line in enumerate(with_tools(tools).splitlines(), 1) if "# <-" in line)


@pytest.mark.parametrize("says", FAULTS)
def test_a_fault_is_reported_once_and_on_its_line(says):
    with pytest.raises(PolicyError) as caught:
        loaded(FAULTS[says])
    [fault] = caught.value.faults
    assert says in fault.message
    assert fault.line == marked(FAULTS[says])


def test_the_command_exits_1_for_a_cycle(tmp_path):
    (file := tmp_path / "p.yaml").write_text(with_tools(tools := FAULTS["two -> three -> two"]))
    done = subprocess.run([sys.executable, "-m", "reach_sidecar", "check", file], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"p.yaml:{marked(tools)}: " in done.stdout + done.stderr


def test_what_one_policy_waits_for_is_forgotten_by_the_next():
    for first, second in ("ab", "ba"):
        door = "{<<: *door, http: GET /%s, offer: {after: [%s]}}"
        assert first in loaded(f"{first}: {door % (first, second)}\n{second}: {door % (second, '')}").doors


@pytest.mark.parametrize("key", ["steps", "offer"])
def test_neither_is_set_for_all_tools_at_once(key):
    plugin = {"steps": "workflow: {steps: {one: {tool: get}}}", "offer": "offer: true"}[key]
    with pytest.raises(PolicyError, match=r"p.yaml:12: .*(set it on that tool|on the tool)"):
        load(f"{HEAD}plugins: {{{plugin}}}\n".encode(), Path("p.yaml"), CATALOGUE)


def test_a_workflow_is_a_write_if_any_step_however_deep_is():
    tools = "outer: {steps: {a: {tool: inner}}}\ninner: {steps: {a: {tool: put}}}\nreads: {steps: {a: {tool: get}}}"
    effects = {name: entry.tool.effect for name, entry in loaded(tools).doors.items()}
    assert effects == {"get": "read", "put": "write", "outer": "write", "inner": "write", "reads": "read"}
