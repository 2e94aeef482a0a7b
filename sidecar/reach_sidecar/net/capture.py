"""The firewall rules that turn a pod's outgoing TCP aside to the sidecar."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

CHAIN = "REACH"


class CaptureError(Exception):
    pass


@dataclass(frozen=True)
class Capture:
    """Left alone: the sidecar's own traffic, what stays inside the pod, and what is excluded."""

    port: int
    uid: int
    ports: tuple[int, ...] = ()
    ranges: tuple[IPv4Network | IPv6Network, ...] = ()

    def nftables(self) -> str:
        rules = [f"meta skuid {self.uid} return", "fib daddr type local return"]
        rules += [f"tcp dport {port} return" for port in self.ports]
        rules += [f"{'ip' if net.version == 4 else 'ip6'} daddr {net} return" for net in self.ranges]
        rules.append(f"meta l4proto tcp redirect to :{self.port}")
        chain = "\n".join(["chain output {", "type nat hook output priority -100;", *rules, "}"])
        # Adding the table before deleting it makes a second run replace the first, in one transaction.
        return f"add table inet reach\ndelete table inet reach\ntable inet reach {{\n{chain}\n}}\n"

    def iptables(self, version: int, hooked: bool) -> str:
        skipped = [f"-m owner --uid-owner {self.uid}", "-m addrtype --dst-type LOCAL"]
        skipped += [f"-p tcp --dport {port}" for port in self.ports]
        skipped += [f"-d {net}" for net in self.ranges if net.version == version]
        lines = ["*nat", f":{CHAIN} - [0:0]", *(f"-A {CHAIN} {match} -j RETURN" for match in skipped)]
        lines.append(f"-A {CHAIN} -p tcp -j REDIRECT --to-ports {self.port}")
        return "\n".join([*lines, *([] if hooked else [f"-A OUTPUT -p tcp -j {CHAIN}"]), "COMMIT", ""])

    def install(self, backend: str) -> str:
        """Returns the back end that took the rules. `auto` tries each in turn."""
        faults = []
        for name, install in {"nftables": self._by_nftables, "iptables": self._by_iptables}.items():
            try:
                if backend in ("auto", name):
                    install()
                    return name
            except CaptureError as error:
                faults.append(str(error))
        raise CaptureError("; ".join(faults) + ". Capture needs root, with NET_ADMIN and NET_RAW")

    def _by_nftables(self) -> None:
        _run("nft", "-f", "-", rules=self.nftables())

    def _by_iptables(self) -> None:
        has_ipv6 = Path("/proc/net/if_inet6").exists()
        for version, program in [(4, "iptables"), (6, "ip6tables")][: 1 + has_ipv6]:
            hooked = f"-j {CHAIN}" in _run(program, "-t", "nat", "-S", "OUTPUT")
            _run(f"{program}-restore", "--noflush", rules=self.iptables(version, hooked))


def _run(program: str, *arguments: str, rules: str = "") -> str:
    if not (path := shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")):
        raise CaptureError(f"{program} is not installed")
    done = subprocess.run([path, *arguments], input=rules, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CaptureError(f"{program} failed: " + done.stderr.strip().partition("\n")[0])
    return done.stdout
