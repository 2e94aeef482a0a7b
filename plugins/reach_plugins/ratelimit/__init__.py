from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

from msgspec import Meta

from reach_plugins.ratelimit.limiter import Full, Quota, Slots
from reach_sidecar import api
from reach_sidecar.api import Call, Duration, Rate, Refusal, Result, Send, Services, hookimpl


class Limits(api.Settings, frozen=True):
    quota: Rate | None = None
    share: Annotated[float, Meta(gt=0, le=1)] = 0.7
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    wait: Duration = Duration(2)

    def __post_init__(self) -> None:
        if not (self.quota or self.concurrency):
            raise ValueError("give the downstream's quota, as in {quota: 60/min}, or a concurrency")


class RateLimit:
    """Keeps within a share of the downstream's quota, in every window and over all replicas."""

    kind = "guard"
    rank = 60
    Settings = Limits

    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}
        self._slots: defaultdict[str, Slots] = defaultdict(Slots)

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Limits, services: Services) -> Result:
        shadow = settings.mode == "shadow"
        deadline = services.clock.monotonic() + (0 if shadow else settings.wait)
        with ExitStack() as held, ExitStack() as counted:
            try:
                await self._admit(call, settings, services, deadline, held, counted)
            except Full as full:
                message = f"The call was not sent to the service: {full.what}. Wait before trying again."
                refusal = Refusal("rate_limited", message, full.what, retry_after=full.retry_after)
                if not shadow:
                    return Result.refusing(refusal, "ratelimit")
                call.report("verdict", "refused", plugin="ratelimit", code=refusal.code, reason=full.what, shadow=True)
            result = await send(call)
            if result.delivery == "unknown":
                counted.pop_all()
            # The request is under way for as long as its answer is still coming.
            if result.later:
                release = held.pop_all().close
                result.later.add_done_callback(lambda _: release())
            elif result.rest:
                result.rest = _Holding(result.rest, held.pop_all().close)
            return result

    async def _admit(
        self, call: Call, own: Limits, services: Services, deadline: float, held: ExitStack, counted: ExitStack
    ) -> None:
        """A tool's own limits hold besides its route's, since the route's are the downstream's."""
        of_route = services.engine.route_settings(call.route, Limits) if call.tool else own
        levels: list[tuple[str, Limits, Limits | None]] = [(call.route.name, of_route, None)] if of_route else []
        if call.tool:
            levels.insert(0, (f"{call.route.name}/{call.tool.name}", own, of_route))
        for name, settings, above in levels:
            if settings.concurrency and settings.concurrency != (above and above.concurrency):
                held.callback(await self._slots[name].take(settings.concurrency, deadline - services.clock.monotonic()))
        for name, settings, above in levels:
            if settings.quota and not (above and settings.quota is above.quota and settings.share == above.share):
                quota = self._quotas.get(name) or self._quotas.setdefault(name, Quota(name, services))
                quota.configure(settings.quota, settings.share)
                counted.callback(await quota.take(deadline))


class _Holding:
    def __init__(self, body: api.Stream, release: Callable[[], None]) -> None:
        self._body, self._release, self.read = body, release, body.read

    def close(self) -> None:
        self._body.close()
        self._release()
