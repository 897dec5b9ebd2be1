"""The limit for a merge: on every core, read and hash each input, hash and write as many bytes as one has, and sync."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

BLOCK, BLOCKS_PER_TASK = 1 << 21, 16

output, *inputs = sys.argv[1:]
size = Path(inputs[0]).stat().st_size
sources = [os.open(path, os.O_RDONLY) for path in inputs]
target = os.open(output, os.O_WRONLY | os.O_CREAT)
os.ftruncate(target, size)


def copy(first: int) -> None:
    buffer = memoryview(bytearray(BLOCK))
    for offset in range(first, min(first + BLOCKS_PER_TASK * BLOCK, size), BLOCK):
        for source in sources:
            block = buffer[: os.preadv(source, [buffer], offset)]
            blake3(block).digest()
        blake3(block).digest()
        os.pwrite(target, block, offset)
        if hasattr(os, "posix_fadvise"):  # This starts the write-back and frees written pages, as regraft does.
            os.posix_fadvise(target, 0, offset + len(block), os.POSIX_FADV_DONTNEED)


with ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(copy, range(0, size, BLOCKS_PER_TASK * BLOCK)))
os.fsync(target)
