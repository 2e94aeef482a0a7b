"""Puts a sidecar together, and takes it apart again in order."""

import asyncio
import gc
import hashlib
import logging
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Gauge, ProcessCollector

from reach_sidecar import limits
from reach_sidecar.admin import Admin
from reach_sidecar.catalogue import Catalogue
from reach_sidecar.gateway.engine import RunningEngine
from reach_sidecar.gateway.front import Gateway
from reach_sidecar.gateway.routing import Router
from reach_sidecar.journal import FileJournal
from reach_sidecar.net import trust
from reach_sidecar.net.ca import Authority
from reach_sidecar.net.listener import Listener, bind
from reach_sidecar.net.sniffing import Address
from reach_sidecar.policy.load import BUILT_IN
from reach_sidecar.policy.watch import PolicyFile
from reach_sidecar.services import Services
from reach_sidecar.state import StateFolder, publish
from reach_sidecar.store.open import open_store

log = logging.getLogger("reach")


class StartError(Exception):
    pass


@dataclass(frozen=True)
class Options:
    policy: Path | None
    listen: Address
    admin: Address
    state: Path
    store: str | None
    audit: Path | None
    store_limit: int
    # After SIGTERM: how long new requests are still taken, and how long those in progress then have.
    grace: float = 0
    drain: float = 25
    # Where to put the certificates that the agent must trust.
    publish: Path | None = None
    default_proxy: Callable[[str], str | None] = lambda origin: None


@dataclass
class Running:
    address: str
    ca_file: Path
    state: StateFolder
    # The environment variables that the policy takes secrets from.
    secret_variables: set[str]
    grace: float


def _listen(address: Address, flag: str) -> socket.socket:
    try:
        return bind(address)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise StartError(f"cannot listen on {address[0]}:{address[1]}: {cause}; choose another with {flag}") from None


def _name_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _secret(state: StateFolder, variable: str, file: str) -> str:
    return (
        os.environ.get(variable, "").strip()
        or state.secret(file, lambda: secrets.token_hex(32).encode()).decode().strip()
    )


@asynccontextmanager
async def running(options: Options) -> AsyncIterator[Running]:
    catalogue = Catalogue.installed()
    policy = PolicyFile(options.policy or BUILT_IN, catalogue)
    async with AsyncExitStack() as stack:
        try:
            state = StateFolder(options.state)
            authority = Authority(state)
            if options.publish:
                publish(options.publish / "ca.crt", authority.file.read_bytes())
                publish(options.publish / "ca-bundle.crt", trust.bundle(authority.file))
            key = _secret(state, "REACH_HASH_KEY", "hash.key")
            token = _secret(state, "REACH_ADMIN_TOKEN", "admin.token")
            journal = FileJournal(options.audit)
        except OSError as error:
            raise StartError(f"cannot write {error.filename}: {error.strerror}; see --state and --audit") from None
        stack.push_async_callback(journal.close)
        store = await open_store(options.store, state.path, options.store_limit * limits.MIB)
        stack.push_async_callback(store.close)
        services = Services(store, journal, hashlib.sha256(key.encode()).digest())
        services.engine = engine = RunningEngine(lambda: policy.current, services, options.default_proxy)
        stack.push_async_callback(engine.close)
        _add_own_metrics(services, journal)
        for plugin in catalogue.values():
            if "lifespan" in plugin.hooks:
                await stack.enter_async_context(asynccontextmanager(plugin.ask)("lifespan", services=services))

        # Nothing listens until every plugin is up, so an open port is a ready one.
        traffic = stack.enter_context(_listen(options.listen, "--listen"))
        sockets = [traffic]
        if options.listen[0] == "127.0.0.1":
            with suppress(OSError):  # Captured IPv6 arrives there, on a machine that has it.
                sockets.append(stack.enter_context(bind(("::1", traffic.getsockname()[1]))))
        admin_socket = stack.enter_context(_listen(options.admin, "--admin"))
        gateway = Gateway(engine, Router(*traffic.getsockname()[:2]))
        admin = Admin(services, token)
        await admin.start(admin_socket)
        stack.push_async_callback(admin.stop)
        listener = Listener(sockets, gateway, authority, services.metrics)
        services.spawn(policy.watch(services.metrics))
        # What exists now lives for good, and need not be walked by every collection.
        gc.freeze()
        gc.set_threshold(10_000)
        # How long a thread at heavy work can keep the event loop waiting, each time that the loop wakes.
        sys.setswitchinterval(0.001)
        admin.ready = True
        log.info("ready: traffic on %s, admin on %s", _name_of(traffic), _name_of(admin_socket))
        sidecar = Running(_name_of(traffic), authority.file, state, policy.secret_variables, options.grace)
        try:
            yield sidecar
        finally:
            admin.ready = False
            log.info("stopping")
            await asyncio.sleep(sidecar.grace)
            services.stopping = True
            deadline = services.clock.monotonic() + options.drain
            await listener.drain(options.drain)
            await services.wind_down(deadline - services.clock.monotonic())


def _add_own_metrics(services: Services, journal: FileJournal) -> None:
    ProcessCollector(registry=services.metrics)
    up = Gauge("reach_store_up", "0 if the store's last transaction failed.", registry=services.metrics)
    up.set_function(lambda: services.store.up)
    lost = Gauge("reach_audit_lines_dropped", "Lines lost to a blocked or full audit sink.", registry=services.metrics)
    lost.set_function(lambda: journal.dropped)
