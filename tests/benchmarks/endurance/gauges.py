"""What a process holds, from /proc."""

import os
import re
from contextlib import suppress
from pathlib import Path


def memory_mib(pid, *, peak=False):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) / 1024


def sockets(pid):
    count = 0
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += os.readlink(file).startswith("socket:")
    return count
