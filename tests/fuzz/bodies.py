"""Request reading. The first byte chooses the label of the body, or puts the rest in the query."""

import json
from urllib.parse import parse_qsl

from reach_sidecar import jsontext
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Request
from reach_sidecar.protocols.http_tools import Parts

FORM = "application/x-www-form-urlencoded"
LABELS = [None, FORM, "application/json", "text/plain", "multipart/form-data; boundary=b", FORM + "; charset=latin-1"]
PART = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n1\r\n'
WORDS = ["&", "=", "[]", "[0]", "[a]", "%5B", "%ff", "+", "\\ud800", "1e999", "NaN", "\ufeff", "\r\n", "--b", "--b--"]
WORDS += ["; filename=", "; name*=utf-8''", "; filename*0*=", "Content-Type: ", "Content-Transfer-Encoding: "]
SEEDS = [bytes([at]) + b"n=1&a[b][]=2&a[b][]=%C3%A9&c=1&c=2" for at in (0, 1, 5)]
SEEDS += [bytes([at]) + b'{"n": 1.10, "a": [true, {"b": "\\u00e9"}]}' for at in (1, 2, 3)]
SEEDS += [b"\3[INFO] x", b"\4" + PART % (b"n", b"") + PART % (b"a[f]", b'; filename="f"') + b"--b--"]


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def check(data):
    label, body = LABELS[data[0] % len(LABELS)] if data else None, data[1:]
    request = Request.to("POST", "http://shop.test/pay", {"Content-Type": label or FORM}, body if label else b"")
    if not label:
        request.target += "?" + body.decode(errors="surrogateescape")
    parts = Parts(request)
    arguments, _ = parts.arguments({})
    jsontext.digest(parts.whole())
    if parts.flaw:
        return
    if label in (None, FORM) and (parts.form or not label):
        text = body.decode("utf-8-sig" if label else "utf-8", "surrogateescape")
        sent = [value for _, value in parse_qsl(text, True, errors="surrogateescape")]
        assert sorted(leaves(arguments)) == sorted(sent), "a value of the form was not seen"
    elif not parts.form and parts.body is not None:
        assert json.dumps(json.loads(jsontext.dumps(parts.body))) == json.dumps(json.loads(body.decode("utf-8-sig")))
    if not isinstance(parts.body, dict | None) or isinstance(arguments.get("n"), dict | list):
        return
    changed = arguments | {"n": "7"}
    try:
        again = Parts(parts.rewritten(Endpoint("POST", "/pay"), "", {}, changed, ["n"]))
    except Unreadable:
        return
    assert again.flaw or jsontext.digest(again.arguments({})[0]) == jsontext.digest(changed), "a mend changed more"
