"""Signed messages, as the Standard Webhooks specification has them."""

import base64
import hashlib
import hmac

from reach_sidecar.messages import Request
from reach_sidecar.secrets import Secret, SecretError
from reach_sidecar.services import Services
from reach_sidecar.settings import Section

PAUSES = (0, 1, 5, 30, 120)


def signature(secret: Secret, message_id: str, timestamp: str, body: bytes) -> str:
    """What `webhook-signature` holds for this message. Raises `SecretError`."""
    text = secret.reveal().text
    try:
        key = base64.b64decode(text[6:] + "==") if text.startswith("whsec_") else text.encode()
    except ValueError:
        raise SecretError("a webhook secret that begins with whsec_ must be base64") from None
    signed = f"{message_id}.{timestamp}.".encode(errors="surrogateescape") + body
    return "v1," + base64.b64encode(hmac.digest(key, signed, hashlib.sha256)).decode()


class Webhook(Section, frozen=True):
    url: Secret
    secret: Secret

    async def send(self, message_id: str, body: bytes, services: Services) -> str | None:
        """Try for a few minutes. Returns why it did not get through, if it did not."""
        cause = None
        try:
            for pause in PAUSES:
                await services.clock.sleep(pause)
                result = await services.engine.fetch(self._request(message_id, str(int(services.clock.now())), body))
                if result.status < 300:
                    return None
                cause = str(result.refusal.reason) if result.refusal else f"HTTP {result.status}"
        except SecretError as error:
            return str(error)
        return cause

    def _request(self, message_id: str, timestamp: str, body: bytes) -> Request:
        if not (url := self.url.reveal().text).startswith(("https://", "http://")):
            raise SecretError("the webhook's url must be an https or http URL")
        headers = {"webhook-id": message_id, "webhook-timestamp": timestamp, "Content-Type": "application/json"}
        headers["webhook-signature"] = signature(self.secret, message_id, timestamp, body)
        return Request.to("POST", url, headers, body)
