import subprocess

from uv import find_uv_bin


def uv(*arguments):
    """Tests run without the shell's trust settings, so a package mirror's CA has to come from the system's store."""
    done = subprocess.run([find_uv_bin(), "--tls-ca-store", "system", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
