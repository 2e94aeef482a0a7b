"""A client and a server that put exactly the given bytes on the wire, and the model traffic to send between them.

HTTP libraries tidy URLs, add headers and mend framing, which would hide the very things that these tests look for.
"""

import gzip
import http.client
import json
import os
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import zlib
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from subprocess import PIPE
from urllib.parse import urlsplit

import brotli
import pytest

from reach_sidecar.testing import dialects
from reach_sidecar.testing.process import Sidecar
from reach_sidecar.testing.script import Use

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PATIENCE = 20
"""Seconds to wait for something that should happen at once. Only a failing test waits this long."""

JSON = {"Content-Type": "application/json"}
SSE = {"Content-Type": "text/event-stream"}
BROKEN = (http.client.IncompleteRead, ConnectionError)


@contextmanager
def shared_sidecar(policy, **options):
    """Like the `reach` fixture, for a fixture that lasts a whole module."""
    with Sidecar(policy, **options) as sidecar:
        yield sidecar
        assert "Traceback" not in sidecar.log(), sidecar.log()


@contextmanager
def reach_exec(policy, folder, command, env=None):
    """`reach exec` around `command`, with its standard input and output on pipes and its files in `folder`."""
    (folder / "policy.yaml").write_text(json.dumps(policy))
    settings = {"POLICY": folder / "policy.yaml", "STATE": folder / "state", "AUDIT": folder / "audit.jsonl"}
    settings |= {"LISTEN": "127.0.0.1:0", "ADMIN": "127.0.0.1:0"}
    env = os.environ | {f"REACH_{name}": str(value) for name, value in settings.items()} | (env or {})
    command = [sys.executable, "-m", "reach_sidecar", "exec", "--", *command]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def route(name, kind, upstream, **settings):
    return {"name": name, "kind": kind, "upstream": upstream, **settings}


def policy(*routes, **settings):
    return {"version": 1, "routes": list(routes), **settings}


def encode(value):
    return value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()


def _pairs(headers):
    return list(headers.items() if isinstance(headers, dict) else headers)


# The server


class Request:
    """A request as it reached an `Upstream`, and the connection on which to answer it."""

    def __init__(self, line, file, connection):
        self.method, self.target, _ = line.decode("latin-1").split(" ")
        self.file, self.connection = file, connection
        self.headers = http.client.HTTPMessage()
        while field := file.readline().rstrip(b"\r\n").decode("latin-1"):
            name, _, value = field.partition(":")
            self.headers.set_raw(name, value.strip(" \t"))

    def pieces(self):
        """The body as it arrives."""
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self._whole(self.file.readline()), 16):
                yield self.file.read(size)
                self.file.readline()
            self.file.readline()
            return
        left = int(self.headers["Content-Length"] or 0)
        while left:
            yield (piece := self._whole(self.file.read1(min(left, 1 << 20))))
            left -= len(piece)

    @staticmethod
    def _whole(data):
        if not data:
            raise ConnectionAbortedError("the request was cut short")
        return data

    @cached_property
    def body(self):
        return b"".join(self.pieces())

    def json(self):
        return json.loads(self.body)

    def write(self, data):
        self.connection.sendall(data)

    def write_head(self, status, headers):
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self.write(f"HTTP/1.1 {status}\r\n{fields}\r\n".encode("latin-1"))


class Upstream(socketserver.ThreadingTCPServer):
    """Use as a context manager. An answer is a function of a `Request`; raising `ConnectionError` hangs up."""

    daemon_threads, block_on_close, request_queue_size = True, False, 512

    def __init__(self, *answers, tls=None):
        super().__init__(("127.0.0.1", 0), None)
        self.tls, self.port = tls, self.server_address[1]
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        self.play(*answers)

    def play(self, *answers):
        """Forget what was sent so far, and give these answers in order. The last is repeated."""
        self.answers, self.requests = answers or [whole(b"ok")], []
        return self

    def finish_request(self, connection, _):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True)
            with connection:
                self.converse(connection)

    def converse(self, connection):
        with connection.makefile("rb") as file:
            while line := file.readline():
                self.requests.append(request := Request(line, file, connection))
                self.answers[min(len(self.requests), len(self.answers)) - 1](request)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Listener(Upstream):
    """A server that does not speak HTTP: `converse` is given each socket."""

    def __init__(self, converse):
        super().__init__()
        self.converse = converse


def whole(body=b"", headers=JSON, status="200 OK"):
    def answer(request):
        _ = request.body
        request.write_head(status, [*_pairs(headers), ("Content-Length", len(encode(body)))])
        request.write(encode(body))

    return answer


def verbatim(data, then=None):
    def answer(request):
        _ = request.body
        request.write(data)
        if then:
            then(request)

    return answer


def chunked(pieces, headers=SSE, status="200 OK", then=None):
    """One write for each piece. A piece that is a function is called instead. `then` replaces the clean ending."""

    def answer(request):
        _ = request.body
        request.write_head(status, [*_pairs(headers), ("Transfer-Encoding", "chunked")])
        for piece in pieces:
            if callable(piece):
                piece()
            elif piece:
                request.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if then:
            then(request)
        else:
            request.write(b"0\r\n\r\n")

    return answer


def hang_up(request):
    _ = request.body
    raise ConnectionAbortedError


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    hang_up(request)


def pause(seconds):
    return lambda: time.sleep(seconds)


def paced(pieces, gap=0.0002):
    """Without a gap, the reader would get several writes in one read."""
    return [step for piece in pieces for step in (piece, pause(gap) if gap else os.sched_yield)]


def single_bytes(data):
    return [data[at : at + 1] for at in range(len(data))]


class Gate(threading.Event):
    """A piece that holds a reply back until the test calls `set`. It outwaits any client."""

    def __call__(self):
        self.wait(3 * PATIENCE)


# The client


@dataclass(frozen=True)
class Reply:
    status: int
    reason: str
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.headers["Reach-Code"]


def connect(url):
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def read_head(connection):
    """Byte by byte, so that what follows the head is left on the socket."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def tunnel(proxy, authority):
    connection = connect(proxy)
    connection.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
    head = read_head(connection)
    assert head.startswith(b"HTTP/1.1 200"), head
    return connection


def write_request(connection, method, target, headers, body=None):
    """`body` is bytes, a JSON value, or an iterator of pieces, which are chunked unless `headers` has the length."""
    headers = _pairs(headers)
    framed = any(name.lower() == "content-length" for name, _ in headers)
    if hasattr(body, "__next__"):
        pieces = body
        headers += [] if framed else [("Transfer-Encoding", "chunked")]
    else:
        pieces = [] if body is None else [encode(body)]
        headers += [] if framed or body is None else [("Content-Length", len(pieces[0]))]
        framed = True
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers)
    # A server may refuse a request, and stop reading, before all of it is sent.
    with suppress(ConnectionError):
        connection.sendall(f"{method} {target} HTTP/1.1\r\n{fields}\r\n".encode("latin-1"))
        for piece in pieces:
            if callable(piece):
                piece()
            else:
                connection.sendall(piece if framed else b"%x\r\n%s\r\n" % (len(piece), piece))
        if not framed:
            connection.sendall(b"0\r\n\r\n")


def read_reply(connection, method="GET"):
    with closing(http.client.HTTPResponse(connection, method=method)) as reply:
        reply.begin()
        return Reply(reply.status, reply.reason, reply.headers, reply.read())


@contextmanager
def opened(url, body=None, headers=None, *, method=None, proxy=None, over=None):
    """Send a request, directly, by way of `proxy`, or `over` a socket, and yield the reply with its body unread."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    method = method or ("GET" if body is None else "POST")
    headers = _pairs((JSON if body is not None else {}) if headers is None else headers)
    if all(name.lower() != "host" for name, _ in headers):
        headers.insert(0, ("Host", host))
    with over or connect(proxy or f"{scheme}://{host}") as connection:
        write_request(connection, method, url if proxy else f"/{path}", headers, body)
        with closing(http.client.HTTPResponse(connection, method=method)) as reply:
            reply.begin()
            yield reply


def send(url, body=None, headers=None, **options):
    with opened(url, body, headers, **options) as reply:
        return Reply(reply.status, reply.reason, reply.headers, reply.read())


def read_until(reply, marker):
    received = b""
    while marker not in received:
        piece = reply.read1()
        assert piece, f"the reply ended without {marker!r}: {received!r}"
        received += piece
    return received


def read_broken(reply):
    """What arrived before the reply broke off. Fails if it ended cleanly."""
    received = b""
    with pytest.raises(BROKEN):
        while piece := reply.read1():
            received += piece
    return received


# Content encodings

COMPRESS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}
_DECOMPRESS = {"gzip": gzip.decompress, "deflate": zlib.decompress, "br": brotli.decompress, "zstd": zstd.decompress}


def decoded(message):
    """The body of a request or reply, read as its own headers say it should be."""
    encoding = message.headers["Content-Encoding"]
    return _DECOMPRESS[encoding](message.body) if encoding else message.body


def compress_each(encoding, pieces):
    """One compressed stream, flushed after each piece as a server that streams events does. One piece longer."""
    if encoding == "br":
        stream = brotli.Compressor()
        return [*(stream.process(piece) + stream.flush() for piece in pieces), stream.finish()]
    if encoding == "zstd":
        stream = zstd.ZstdCompressor()
        return [*(stream.compress(piece, stream.FLUSH_BLOCK) for piece in pieces), stream.flush()]
    stream = zlib.compressobj(wbits=31 if encoding == "gzip" else 15)
    return [*(stream.compress(piece) + stream.flush(zlib.Z_SYNC_FLUSH) for piece in pieces), stream.flush()]


# Model traffic

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
SCHEMAS = {
    "get": {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "note": {"type": "string"}},
        "required": ["id"],
    },
    "now": {"type": "object", "properties": {}},
}
VALID = Use("get", {"id": 7})
MENDABLE = Use("get", {"id": "7"})
INVALID = Use("get", {"id": "oops"})

every_dialect = pytest.mark.parametrize("dialect", PATHS)
every_history = pytest.mark.parametrize(
    ("dialect", "chained"),
    [*((dialect, False) for dialect in PATHS), ("responses", True)],
    ids=[*PATHS, "previous_response_id"],
)
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def tools(dialect):
    if dialect == "anthropic":
        return [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    functions = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    return [{"type": "function", **({"function": each} if dialect == "chat" else each)} for each in functions]


def question(dialect, stream=False, history=None):
    """A request that offers `get` and `now`. Its words are new, so it never continues another test's conversation."""
    history = history or [{"role": "user", "content": f"Look up {os.urandom(6).hex()}."}]
    body = {"model": "m", "stream": stream, "tools": tools(dialect)}
    return body | ({"input": history} if dialect == "responses" else {"max_tokens": 99, "messages": history})


def _written(dialect, parts):
    writer = {"chat": dialects.Chat, "responses": dialects.Responses, "anthropic": dialects.Anthropic}[dialect]()
    answer = dialects.Answer(list(parts), None, 10, 5)
    return writer, writer.write({}, answer), answer


def completion(dialect, *parts):
    """The JSON of a whole reply made of these `Say` and `Use` parts."""
    return _written(dialect, parts)[1]


def events(dialect, *parts):
    """The same as a stream, one item for each event."""
    writer, reply, answer = _written(dialect, parts)
    return [event.encode() for event in writer.stream(reply, answer)]


def split_at(events, marker):
    """The events up to and including the first that has `marker`, and the rest."""
    cut = next(number for number, event in enumerate(events, 1) if marker in event)
    return events[:cut], events[cut:]


def says(dialect, stream, *parts):
    return chunked(events(dialect, *parts)) if stream else whole(completion(dialect, *parts))


def chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    body = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return b"data: %s\n\n" % encode(body)


def chat_stream(*fragments, finish_reason="tool_calls"):
    """A Chat Completions stream with one chunk for each of these entries of `tool_calls`."""
    calls = [chunk({"tool_calls": [fragment]}) for fragment in fragments]
    return [chunk({"role": "assistant"}), *calls, chunk({}, finish_reason), b"data: [DONE]\n\n"]


def payloads(body):
    """The JSON of each event in a stream."""
    found, data = [], []
    for line in [*body.removeprefix(b"\xef\xbb\xbf").splitlines(), b""]:
        if line.startswith(b"data:"):
            data.append(line[5:].strip())
        elif not line and data:
            found += [] if data == [b"[DONE]"] else [json.loads(b"\n".join(data))]
            data = []
    return found


def calls_in(dialect, stream, body):
    """The name and arguments of each call in a reply, read as strictly as the SDKs read them."""
    texts = _streamed_calls(dialect, payloads(body)) if stream else _whole_calls(dialect, json.loads(body))
    return [(name, json.loads(text or "{}")) for name, text in texts]


def _whole_calls(dialect, reply):
    if dialect == "chat":
        functions = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls") or []]
        return [(function["name"], function["arguments"]) for function in functions]
    if dialect == "responses":
        return [(item["name"], item["arguments"]) for item in reply["output"] if item["type"] == "function_call"]
    return [(block["name"], json.dumps(block["input"])) for block in reply["content"] if block["type"] == "tool_use"]


def _streamed_calls(dialect, stream):
    calls = {}
    for event in stream:
        if dialect == "chat":
            for fragment in (f for choice in event["choices"] for f in choice["delta"].get("tool_calls") or []):
                assert fragment["index"] <= len(calls), "calls are numbered from 0, with no gap"
                call = calls.setdefault(fragment["index"], ["", ""])
                call[0] += fragment["function"].get("name") or ""
                call[1] += fragment["function"].get("arguments") or ""
        elif event["type"] == "response.output_item.added" and event["item"]["type"] == "function_call":
            calls[event["output_index"]] = [event["item"]["name"], event["item"]["arguments"]]
        elif event["type"] == "response.function_call_arguments.delta":
            calls[event["output_index"]][1] += event["delta"]
        elif event["type"] == "response.completed":
            assert _whole_calls(dialect, event["response"]) == [*map(tuple, calls.values())], "the copies disagree"
        elif event["type"] == "content_block_start" and event["content_block"]["type"] == "tool_use":
            calls[event["index"]] = [event["content_block"]["name"], ""]
        elif event["type"] == "content_block_delta" and event["delta"]["type"] == "input_json_delta":
            calls[event["index"]][1] += event["delta"]["partial_json"]
    return calls.values()


class Agent:
    """One conversation through a provider's own SDK, whose stream readers are the least forgiving clients."""

    def __init__(self, dialect, base_url, stream, *, chained=False):
        """With `chained`, Responses is sent `previous_response_id` in place of the history."""
        self.dialect, self.stream, self.chained = dialect, stream, chained
        self.history, self.calls, self.reply = [], [], None
        options = {"api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
        if dialect == "anthropic":
            from anthropic import Anthropic

            self.client = Anthropic(base_url=base_url, **options)
        else:
            from openai import OpenAI

            self.client = OpenAI(base_url=f"{base_url}/v1", **options)

    def ask(self, words=None):
        """Returns the name and arguments of each call in the reply."""
        self.history.append({"role": "user", "content": words or f"Look up {os.urandom(6).hex()}."})
        return self._turn()

    def answer(self, result="found"):
        """Give this result to each call of the last reply."""
        if self.dialect == "chat":
            self.history += [{"role": "tool", "tool_call_id": call, "content": result} for call in self.calls]
        elif self.dialect == "responses":
            self.history += [{"type": "function_call_output", "call_id": call, "output": result} for call in self.calls]
        else:
            results = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in self.calls]
            self.history.append({"role": "user", "content": results})
        return self._turn()

    def _turn(self):
        request = {key: value for key, value in question(self.dialect, history=self.history).items() if key != "stream"}
        self.reply = getattr(self, f"_{self.dialect}")(request)
        return calls_in(self.dialect, False, encode(self.reply))

    def _fetch(self, api, request, final):
        if not self.stream:
            return api.create(**request).to_dict(mode="json", exclude_none=True, warnings=False)
        with api.stream(**request) as stream:
            return getattr(stream, final)().to_dict(mode="json", exclude_none=True, warnings=False)

    def _chat(self, request):
        reply = self._fetch(self.client.chat.completions, request, "get_final_completion")
        self.history.append(message := reply["choices"][0]["message"])
        self.calls = [call["id"] for call in message.get("tool_calls", [])]
        return reply

    def _responses(self, request):
        previous = {"previous_response_id": self.reply["id"]} if self.chained and self.reply else {}
        reply = self._fetch(self.client.responses, request | previous, "get_final_response")
        self.history = [] if self.chained else self.history + reply["output"]
        self.calls = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        return reply

    def _anthropic(self, request):
        reply = self._fetch(self.client.messages, request, "get_final_message")
        self.history.append({"role": "assistant", "content": reply["content"]})
        self.calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        return reply
