"""The operators' side: the admin API, and the webhook that tells them that there is something to decide."""

import logging
from collections.abc import Mapping
from typing import Any

from reach_plugins.confirm import approvals
from reach_plugins.confirm.approvals import Approval
from reach_sidecar.api import AdminError, Rows, Services, Webhook, jsontext

log = logging.getLogger("reach")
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
        services, cause = self._services, "too many are waiting to be announced"
        if self._announcing < MAX_ANNOUNCING:
            body = jsontext.dumps({"type": "approval.pending", "data": approval.describe(services.clock.now())})
            self._announcing += 1
            try:
                cause = await webhook.send(approval.id, body, services) or ""
            finally:
                self._announcing -= 1
        if cause:
            log.error("approval %s was not announced: %s", approval.id, cause)
            services.engine.report(approval.event("unannounced"))
