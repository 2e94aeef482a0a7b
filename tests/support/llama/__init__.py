"""A real language model, small enough for one CPU thread, behind llama.cpp's server.

    micromamba create -y -p .tools/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'
    mkdir -p .tools/bin && ln -s ../llama.cpp/bin/llama-server .tools/bin/

The model is downloaded (724 MB) and converted on first use. Tests run without the shell's proxy and CA variables, so
where the download needs those, do it beforehand: `uv run python -c "from tests.support import llama; llama.weights()"`.
"""

import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from reach_sidecar.testing.process import eventually
from tests.support.needs import ROOT, program

HERE = Path(__file__).parent
REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"


def weights():
    file = ROOT / ".tools" / "models" / "SmolLM2-360M-Instruct-Q8_0.gguf"
    if not file.exists():
        uv_run = [program("uv"), "run", "--no-project", "--with", "gguf,numpy,huggingface_hub"]
        subprocess.run([*uv_run, HERE / "convert.py", REPOSITORY, file], check=True)
    return file


@contextmanager
def llama_server(log):
    """Yield the server's URL. It decodes greedily and briefly unless a request says otherwise."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("llama-server"), "--model", weights(), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--jinja", "--chat-template-file", HERE / "tools.jinja", "--temp", "0", "--predict", "64"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "2048"]
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: process.poll() is not None or _healthy(url), 60)
            assert _healthy(url), log.read_text()
            yield url
        finally:
            process.kill()


def _healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
