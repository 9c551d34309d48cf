"""Running a command as another user, or with mounts and a network of its own. Both need root on Linux."""

import shutil
import subprocess
import sys

import pytest

ALONE = ["unshare", "--mount", "--net"]
_START_LOOPBACK = (
    "fcntl.ioctl(own := socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"  # SIOCSIFFLAGS, IFF_UP
)
WITH_LOOPBACK = [
    sys.executable,
    "-c",
    f"import fcntl, os, socket, struct, sys; {_START_LOOPBACK}; os.execvp(sys.argv[1], sys.argv[1:])",
]
"""A network of one's own starts with its loopback down."""


def as_user(uid):
    """The user may read anything, since Python may live in root's home. Only file modes let it write."""
    ids = [f"--reuid={uid}", "--regid=65534", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def _works(prefix):
    return shutil.which(prefix[0]) and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0


needs_users = pytest.mark.skipif(not _works(as_user(65534)), reason="needs root and setpriv, to become another user")
needs_mounts = pytest.mark.skipif(not _works(ALONE), reason="needs root and unshare, for a mount of its own")


def assert_readable_by_all(folder):
    for path in folder.rglob("*"):
        needed = 0o005 if path.is_dir() else 0o004
        assert path.stat().st_mode & needed == needed, path
