"""Runs a pod's manifest as a kubelet would, as far as namespaces go.

Every container has the pod's network, and its own root, mounts, processes, user, capabilities and variables. The
image is the host's programs with this checkout. Resources and seccomp profiles are not applied.
"""

import http.client
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from reach_sidecar.testing.process import eventually
from tests.support import needs
from tests.support.namespaces import POD, REACH

IMAGE = "reach:test"
_RUNTIME_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE", "NET_RAW"]


def image_folders():
    python = [Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parents[1]]
    if Path(sys.executable).is_symlink():
        python.append((Path(sys.executable).parent / Path(sys.executable).readlink()).parents[1])
    system = [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib64", "etc", "dev")]
    found = {path for path in [*system, *python, needs.ROOT] if path.exists()}
    return sorted(path for path in found if not found & set(path.parents))


class Kubelet:
    """`secrets` and `config_maps` give each object's keys and values, by its name."""

    def __init__(self, network, pod, *, secrets, config_maps):
        self._network, self._spec = network, pod["spec"]
        self._secrets, self._config_maps = secrets, config_maps
        self._folder = Path(tempfile.mkdtemp(dir=network.folder))
        self._volumes = {volume["name"]: self._volume(volume) for volume in self._spec["volumes"]}
        self._containers = {each["name"]: each for each in [*self._spec["initContainers"], *self._spec["containers"]]}
        self._sidecars = {}

    def initialise(self):
        """Each init container in turn: to its end or, for a sidecar, until its startup probe passes."""
        for container in self._spec["initContainers"]:
            if container.get("restartPolicy") == "Always":
                self.start_sidecar(container["name"])
            else:
                self.run(container["name"])

    def run(self, name, command=None):
        """The output of a container, or of another command in its place."""
        log = f"{name}-exec" if command else name
        assert self._start(name, log, command).wait(90) == 0, self.log(log)
        return self.log(log)

    def start_sidecar(self, name):
        self._sidecars[name] = process = self._start(name, name)
        eventually(lambda: process.poll() is not None or self.probe(name, "startupProbe"), 90)
        assert self.probe(name, "startupProbe"), self.log(name)

    def stop_sidecar(self, name):
        """Its exit code, if that comes within the pod's grace period."""
        process = self._sidecars.pop(name)
        os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)
        return process.wait(self._spec["terminationGracePeriodSeconds"])

    def probe(self, name, kind):
        """From outside the pod, to its address."""
        get = self._containers[name][kind]["httpGet"]
        connection = http.client.HTTPConnection(POD.v4, get["port"], timeout=10)
        try:
            with self._network.server.entered():
                connection.request("GET", get["path"])
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def log(self, name):
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def read(self, volume, path):
        return (self._volumes[volume] / path).read_text()

    def update(self, config_map, files):
        for volume in self._spec["volumes"]:
            if volume.get("configMap", {}).get("name") == config_map:
                _project(self._volumes[volume["name"]], files)

    def _volume(self, volume):
        (folder := self._folder / volume["name"]).mkdir()
        folder.chmod(0o777 if "emptyDir" in volume else 0o755)
        if "secret" in volume:
            _project(folder, self._secrets[volume["secret"]["secretName"]])
        elif "configMap" in volume:
            _project(folder, self._config_maps[volume["configMap"]["name"]])
        elif "persistentVolumeClaim" in volume and self._group() is not None:
            os.chown(folder, 0, self._group())
            folder.chmod(0o2775)
        return folder

    def _group(self):
        return self._spec.get("securityContext", {}).get("fsGroup")

    def _variables(self, container):
        variables = {}
        for each in container.get("env", []):
            if not (source := each.get("valueFrom", {}).get("secretKeyRef")):
                variables[each["name"]] = each["value"]
            elif not source.get("optional") or source["key"] in self._secrets.get(source["name"], {}):
                variables[each["name"]] = self._secrets[source["name"]][source["key"]]
        return variables

    def _mounting(self, container, root):
        steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "root", root], ["mkdir", f"{root}/proc", f"{root}/tmp"]]
        steps.append(["mount", "-t", "proc", "proc", f"{root}/proc"])
        mounts = [(folder, folder, "rbind,ro") for folder in image_folders()]
        for each in container.get("volumeMounts", []):
            source = self._volumes[each["name"]] / each.get("subPath", "")
            assert source.exists(), f"{each} is mounted before it is written"
            mounts.append((source, Path(each["mountPath"]), "bind,ro" if each.get("readOnly") else "bind"))
        # The outermost first: a checkout may lie under a volume's path, as it does in /tmp.
        for source, target, options in sorted(mounts, key=lambda mount: mount[1]):
            if source.is_dir():
                steps.append(["mkdir", "-p", f"{root}{target}"])
            elif not target.exists():
                steps.append(["install", "-D", "/dev/null", f"{root}{target}"])
            steps.append(["mount", "-o", options, source, f"{root}{target}"])
        return steps

    def _start(self, name, log, command=None):
        container, root = self._containers[name], tempfile.mkdtemp(dir=self._folder)
        ours = container["image"] == IMAGE
        security = self._spec.get("securityContext", {}) | container.get("securityContext", {})
        user = security.get("runAsUser", 17400 if ours else 0)
        assert user or not security.get("runAsNonRoot"), f"{name} would be refused for running as root"
        asked = security.get("capabilities", {})
        capabilities = [*([] if "ALL" in asked.get("drop", []) else _RUNTIME_CAPABILITIES), *asked.get("add", [])]
        steps = self._mounting(container, root)
        if security.get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", root])
        enter = [needs.program("chroot"), root, needs.program("setpriv"), "--reuid", user]
        enter += ["--regid", security.get("runAsGroup", 0)]
        enter += ["--clear-groups"] if self._group() is None else ["--groups", self._group()]
        enter += ["--inh-caps=-all", "--bounding-set=-all" + "".join(f",+{each.lower()}" for each in capabilities)]
        enter += ["--no-new-privs"] if security.get("allowPrivilegeEscalation") is False else []
        command = command or [*container.get("command", REACH if ours else []), *container.get("args", [])]
        script = " && ".join(["umask 022", *(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
        alone = [needs.program("unshare"), "--pid", "--kill-child", "sh", "-c", script, "sh", *enter, *command]
        with (self._folder / f"{log}.log").open("w") as out:
            return self._network.pod.start(alone, env=self._variables(container), stdout=out, stderr=subprocess.STDOUT)


def _project(folder, files):
    """All the files change at once, by the swap of one link."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    version.chmod(0o755)
    for name, text in files.items():
        (version / name).write_text(text)
        (version / name).chmod(0o644)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")
