"""The limit for a merge: read every input, write as many bytes as one has, and sync."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

output, *inputs = map(Path, sys.argv[1:])
buffer = memoryview(bytearray(1 << 21))
with ExitStack() as stack:
    target = stack.enter_context(output.open("wb", buffering=0))
    sources = [stack.enter_context(path.open("rb", buffering=0)) for path in inputs]
    while size := [source.readinto(buffer) for source in sources][-1]:
        target.write(buffer[:size])
        if hasattr(os, "posix_fadvise"):  # This starts the write-back and frees written pages, as regraft does.
            os.posix_fadvise(target.fileno(), 0, target.tell(), os.POSIX_FADV_DONTNEED)
    os.fsync(target.fileno())
