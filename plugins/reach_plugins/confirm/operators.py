"""The operators' side: the admin API, and the webhook that tells them that there is something to decide."""

import base64
import hashlib
import hmac
import logging
from collections.abc import Mapping
from typing import Any

from reach_plugins.confirm import approvals
from reach_plugins.confirm.approvals import Approval
from reach_plugins.confirm.triggers import Webhook
from reach_sidecar.api import AdminError, Request, Rows, SecretError, Services, jsontext

log = logging.getLogger("reach")
PAUSES = (0, 1, 5, 30, 120)
MAX_ANNOUNCING = 200


class Operators:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._announcing = 0

    async def listing(self, asked: Mapping[str, Any]) -> Any:
        store, now = self._services.store, self._services.clock.now()
        ids = await store.scan("pending:", str)
        found = await store.peek([f"approval:{approval_id}" for approval_id in ids], Approval) if ids else []
        pending = [approval for approval in found if approval and approval.state_at(now) == "pending"]
        return [approval.describe(now) for approval in sorted(pending, key=lambda approval: approval.at)]

    async def decide(self, step: str, asked: Mapping[str, Any]) -> Any:
        now = self._services.clock.now()

        def change(rows: Rows) -> Approval:
            if (approval := approvals.load(rows, asked["id"])) is None:
                raise AdminError(404, "there is no such approval")
            if step == "approve" and "operator" not in approval.approvers:
                raise AdminError(403, "only the user can approve this call, in the chat")
            approval.by = str(asked.get("by") or "admin token")[:200]
            if not approval.move(rows, step, now):
                raise AdminError(409, f"this approval is already {approval.state_at(now)}")
            return approval

        approval = await self._services.store.update(change, durable=True)
        self._services.engine.report(approval.event(approval.state))
        return approval.describe(now)

    async def announce(self, approval: Approval, webhook: Webhook) -> None:
        """The call stays held, and listed, whether or not this gets through."""
        clock, cause = self._services.clock, "too many are waiting to be announced"
        body = jsontext.dumps({"type": "approval.pending", "data": approval.describe(clock.now())})
        self._announcing += 1
        try:
            for pause in PAUSES if self._announcing <= MAX_ANNOUNCING else ():
                await clock.sleep(pause)
                result = await self._services.engine.fetch(_signed(webhook, approval.id, body, int(clock.now())))
                if result.status < 300:
                    return
                cause = str(result.refusal.reason) if result.refusal else f"HTTP {result.status}"
        except SecretError as error:
            cause = str(error)
        finally:
            self._announcing -= 1
        log.error("approval %s was not announced: %s", approval.id, cause)
        self._services.engine.report(approval.event("unannounced"))


def _signed(webhook: Webhook, message_id: str, body: bytes, now: int) -> Request:
    """As the Standard Webhooks specification has it."""
    secret, url = webhook.secret.reveal().text, webhook.url.reveal().text
    if not url.startswith(("https://", "http://")):
        raise SecretError("the webhook's url must be an https or http URL")
    try:
        key = base64.b64decode(secret[6:] + "==") if secret.startswith("whsec_") else secret.encode()
    except ValueError:
        raise SecretError("a webhook secret that begins with whsec_ must be base64") from None
    signature = base64.b64encode(hmac.digest(key, f"{message_id}.{now}.".encode() + body, hashlib.sha256)).decode()
    headers = {"webhook-id": message_id, "webhook-timestamp": str(now), "webhook-signature": f"v1,{signature}"}
    return Request.to("POST", url, headers | {"Content-Type": "application/json"}, body)
