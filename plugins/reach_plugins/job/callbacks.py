"""A service's word on a job, posted to the admin port. Nothing is stored before its signature and age are checked."""

import hashlib
import hmac
import logging
import re
from collections.abc import Mapping

from reach_plugins.job.board import Board
from reach_plugins.job.keeper import Keeper
from reach_plugins.job.plan import Callback, remote_id
from reach_sidecar.api import (
    AdminError,
    Event,
    ExpressionError,
    Request,
    Result,
    SecretError,
    Unreadable,
    jsontext,
    webhooks,
)

log = logging.getLogger("reach")


def verified(request: Request, callback: Callback, now: float) -> str:
    """A name for the message, the same each time it is delivered. Raises `AdminError` and `SecretError`."""
    headers, body = request.headers, request.body
    assert isinstance(body, bytes)
    if callback.header:
        parts = [part.strip().partition("=") for part in headers.get(callback.header, "").split(",")]
        timestamp = next((value for name, _, value in parts if name == "t"), "")
        given, message = [value for name, _, value in parts if name == "v1"], hashlib.sha256(body).hexdigest()
        signed = _bytes(f"{timestamp}.") + body
        expected = hmac.digest(callback.secret.reveal().text.encode(), signed, hashlib.sha256).hex()
    else:
        message, timestamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
        given = headers.get("webhook-signature", "").split()
        expected = webhooks.signature(callback.secret, message, timestamp, body)
    if not (message and given and re.fullmatch("[0-9]{1,12}", timestamp)):
        needed = callback.header or "webhook-id, webhook-timestamp and webhook-signature"
        raise AdminError(401, f"it is not signed and dated in {needed}")
    if not any(hmac.compare_digest(_bytes(signature), _bytes(expected)) for signature in given):
        raise AdminError(401, "its signature is wrong")
    if abs(now - int(timestamp)) > callback.max_age:
        raise AdminError(401, f"its timestamp is more than {callback.max_age:g} s from now")
    return jsontext.digest(message)


def _bytes(header: str) -> bytes:
    return header.encode(errors="surrogateescape")


async def receive(board: Board, keeper: Keeper, request: Request, path: Mapping[str, str]) -> Result:
    name, engine = path["tool"], board.services.engine
    plan, tool = board.plans().get(name), engine.tool(name)
    if not (plan and tool and (callback := plan.callback)):
        raise AdminError(404, "no job tool of this name takes callbacks")

    def report(status: str, reason: str | None = None) -> None:
        engine.report(Event("callback", status, None, tool.route, tool=name, reason=reason, plugin="job"))

    def refused(status: int, reason: str) -> AdminError:
        report("refused", reason)
        return AdminError(status, f"the callback is refused: {reason}")

    assert isinstance(request.body, bytes)
    try:
        message = verified(request, callback, board.services.clock.now())
        data = jsontext.load_arguments(request.body)
        remote = remote_id((callback.id or plan.id).value({"args": {}, "data": data}))
    except AdminError as error:
        raise refused(error.status, str(error)) from None
    except (Unreadable, ExpressionError) as error:
        raise refused(422, str(error)) from None
    except SecretError as error:
        log.error("a callback for %s cannot be checked: %s", name, error)
        raise refused(503, "its secret cannot be read") from None
    reading = plan.read(data, callback)
    status, jobs = await board.change(
        lambda records: records.deliver(name, remote, message, reading, plan.ttl), durable=True
    )
    for job in jobs:
        board.report(job, status, None, "callback")
        keeper.follow(name, job.id, plan)
    if not jobs:
        report(status)
    return Result.of({"status": status})
