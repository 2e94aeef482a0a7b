"""The image builds with buildah, and works within the limits of a restricted pod.

No image registry is needed: the base is made by debootstrap, once, and kept under .tools/.
"""

import json
import os
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import namespaces, needs

pytestmark = pytest.mark.timeout(900)
SUITE = "bookworm"


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def debian():
    if not (kept := needs.ROOT / ".tools" / SUITE).exists():
        kept.parent.mkdir(exist_ok=True)
        # Made aside and then renamed, so that a half-made one is never taken for whole.
        with tempfile.TemporaryDirectory(dir=kept.parent) as aside:
            run("unshare", "--mount", needs.program("debootstrap"), "--variant=minbase", SUITE, f"{aside}/root")
            for package in Path(aside).glob("root/var/cache/apt/archives/*.deb"):
                package.unlink()
            if not kept.exists():
                os.rename(f"{aside}/root", kept)
    return kept


class Image:
    """Built in a store of its own under `folder`, and unpacked at `root`."""

    def __init__(self, folder):
        self._folder, self.root = folder, folder / "root"
        self._buildah = [needs.program("buildah"), "--root", folder / "store", "--runroot", folder / "run"]
        base = self.buildah("from", "scratch").strip()
        self.buildah("add", "--quiet", base, debian(), "/")
        self.buildah("commit", "--quiet", "--rm", base, "localhost/base")
        # A package mirror may have a private CA, which this system would then trust.
        roots = ssl.get_default_verify_paths().cafile
        self.buildah(
            *("build", "--isolation", "chroot", "--pull-never", "--build-arg", "BASE=localhost/base"),
            *(["--secret", f"id=ca-bundle,src={roots}"] if roots else []),
            *("--tag", "localhost/reach", "--output", f"type=local,dest={self.root}", needs.ROOT),
        )
        self.root.chmod(0o755)
        self.config = json.loads(self.buildah("inspect", "--type", "image", "localhost/reach"))["OCIv1"]["config"]

    def buildah(self, *arguments):
        # Its mounts go with the namespace, even if it is killed.
        return run("unshare", "--mount", *self._buildah, "--storage-driver", "overlay", *arguments)

    @contextmanager
    def start(self, *arguments, entrypoint=None, user=None, capabilities=(), writable=()):
        """With a read-only root, no capabilities but those given, and no network but a loopback of its own.

        `buildah run` has no read-only root, and an OCI runtime needs more of the host than a CI container may give.
        """
        root, (uid, gid) = str(self.root), (user or self.config["User"]).split(":")
        steps = [[needs.program("ip"), "link", "set", "lo", "up"], ["mount", "-o", "bind,ro", root, root]]
        steps += [["mount", "-t", "proc", "proc", f"{root}/proc"]]
        steps += [["mount", "-t", "tmpfs", "-o", f"uid={uid}", "tmpfs", root + path] for path in ("/dev", *writable)]
        for device in "/dev/null", "/dev/urandom":
            steps += [["touch", root + device], ["mount", "--bind", device, root + device]]
        limits = ["--no-new-privs", "--bounding-set", ",+".join(["-all", *capabilities]), "--inh-caps", "-all"]
        inside = ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups", *limits, "env", "-i"]
        inside += [*self.config["Env"], *(entrypoint or self.config["Entrypoint"]), *(arguments or self.config["Cmd"])]
        script = " && ".join(map(shlex.join, [*steps, ["exec", needs.program("chroot"), root, *inside]]))
        with (self._folder / "output").open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                ["unshare", "--net", "--mount", "sh", "-c", script], start_new_session=True, **streams
            )
        with process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def output(self):
        """Of what was started last."""
        return (self._folder / "output").read_text()

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            assert process.wait(150) == 0, self.output()
        return self.output()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    namespaces.require()
    folder = tmp_path_factory.mktemp("image")
    try:
        yield Image(folder)
    finally:
        shutil.rmtree(folder)


def test_the_demo_runs_with_a_read_only_root_and_only_loopback(image):
    assert "Read-only file system" in image.run("touch /var/tmp/file || true", entrypoint=["sh", "-c"])
    assert "Traceback" not in image.run("demo", writable=["/tmp"])


def test_by_default_it_serves_with_only_its_state_writable_and_stops_on_sigterm(image):
    with image.start(writable=["/var/lib/reach"]) as process:
        eventually(lambda: "ready:" in image.output() or process.poll() is not None, 60)
        assert "ready:" in image.output()

        process.terminate()

        assert process.wait(60) == 0, image.output()


def test_it_runs_reach_as_the_user_that_capture_exempts(image):
    assert (image.config["User"], image.config["Entrypoint"]) == ("17400:17400", ["reach"])


def test_the_init_step_needs_only_net_admin(image):
    shell = {"entrypoint": ["sh", "-c"], "user": "0:0", "capabilities": ["net_admin"]}

    assert "redirect to :17400" in image.run("reach capture && nft list ruleset", **shell)


def test_it_holds_the_locked_versions_with_valkey_and_no_development_tools(image):
    lock = tomllib.loads((needs.ROOT / "uv.lock").read_text())
    locked = {(package["name"], package["version"]) for package in lock["package"]}
    found = [path.stem.split("-") for path in image.root.glob("opt/reach/lib/*/site-packages/*.dist-info")]
    installed = {re.sub(r"[_.]", "-", name).lower(): version for name, version in found}

    assert installed.items() <= locked
    assert "valkey" in installed
    assert not installed.keys() & {"pytest", "pip", "uv"}


def test_no_module_is_compiled_at_start(image):
    output = image.run("-v", "-c", "import reach_sidecar.cli, reach_sidecar.app, valkey", entrypoint=["python"])

    assert not re.findall(r"code object from (\S+\.py)\n", output)
    assert re.search(r"code object from '.*/reach_sidecar/__pycache__/app\.", output)


def test_nothing_of_the_build_is_left_in_it(image):
    assert not [path for path in ("src", "opt/uv", "run/secrets/ca-bundle") if (image.root / path).exists()]
    assert not [setting for setting in image.config["Env"] if re.search("CERT|UV_", setting)]
    mozilla = list(image.root.glob("usr/share/ca-certificates/mozilla/*.crt"))
    assert (image.root / "etc/ssl/certs/ca-certificates.crt").read_text().count("BEGIN CERTIFICATE") == len(mozilla)
