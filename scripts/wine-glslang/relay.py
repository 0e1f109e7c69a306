"""Lets Windows Python under Wine call the Linux system's glslang, which HOST_GLSLANG names."""

import ctypes
import os
import re
import sys
import tempfile
from pathlib import Path

to_unix = ctypes.CDLL("kernel32").wine_get_unix_file_name
to_unix.argtypes, to_unix.restype = [ctypes.c_wchar_p], ctypes.c_char_p
# subprocess can start a Linux program, but cannot wait for it.
spawn_and_wait = ctypes.CDLL("ntdll")["__wine_unix_spawnvp"]
WINDOWS_PATH = re.compile(rb"[A-Z]:\\.*")


def main():
    paths = {}

    def translate(match):
        path = to_unix(match[0].decode())
        paths[path] = match[0]
        return path

    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        command = ["/bin/sh", "-c", '"$@" >"$0" 2>&1', str(log), os.environ["HOST_GLSLANG"]]
        words = [WINDOWS_PATH.sub(translate, word.encode()) for word in command + sys.argv[1:]]
        status = spawn_and_wait((ctypes.c_char_p * (len(words) + 1))(*words), 1)
        printed = log.read_bytes()
    for path in sorted(paths, key=len, reverse=True):
        printed = printed.replace(path, paths[path])
    sys.stdout.buffer.write(printed)
    return status


if __name__ == "__main__":
    sys.exit(main())
