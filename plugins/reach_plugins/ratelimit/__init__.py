from collections import defaultdict
from collections.abc import Callable, Iterator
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
    lint_rules = ("no-rate-limit",)

    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}
        self._slots: defaultdict[str, Slots] = defaultdict(Slots)

    @hookimpl
    def lint(self, subject: api.Subject, settings: Limits | None) -> Iterator[api.Finding]:
        route, tool = subject.route, subject.tool
        if route.kind not in ("http", "mcp") or subject.enforces(settings):
            return
        # A route that has tools is judged by them, since each may have a limit of its own.
        if tool.route if tool else all(each.route != route.name for each in subject.tools.values()):
            yield api.Finding(
                "no-rate-limit",
                "nothing limits the calls to this service; enforce its quota, as in `ratelimit: {quota: 60/min}`",
                "对该服务的调用没有限流；请按它的配额启用限流，例如 `ratelimit: {quota: 60/min}`",
                about="route",
            )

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
