"""The state folder, which only the sidecar's own user can enter."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(0o700, parents=True, exist_ok=True)
        # A mounted volume belongs to someone else, and a folder such as /tmp to everyone. The files are private anyway.
        if not path.stat().st_mode & 0o1000:
            with suppress(PermissionError):
                path.chmod(0o700)

    def secret(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Made once, and the same after every restart."""
        file = self.path / name
        if not file.exists():
            with suppress(FileExistsError), tempfile.NamedTemporaryFile(dir=self.path) as draft:
                draft.write(make())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, file)
        return file.read_bytes()


def publish(file: Path, data: bytes) -> Path:
    """Write a file that holds no secret, in one step."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        draft.write(data)
    os.chmod(draft.name, 0o644)
    return Path(draft.name).replace(file)
