"""Random numbers as a hash of their position, so that no block, worker or device can change them."""

import numpy as np
from numpy.typing import NDArray

from regraft.engine.job import seed_for
from regraft.jit import kernel

u32 = np.uint32


def stream_of(seed: int, model: int) -> int:
    return seed_for(seed, f"model {model}")


@kernel("u4(u4)")
def _mix(x: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser, in which each bit of the input flips each bit of the output half of the time."""
    x = u32(u32(x ^ (x >> u32(16))) * u32(0x85EB_CA6B))
    x = u32(u32(x ^ (x >> u32(13))) * u32(0xC2B2_AE35))
    return u32(x ^ (x >> u32(16)))


@kernel("void(f4[::1], i8, i8)", reorder_sums=False)
def uniform(numbers: NDArray[np.float32], position: int, stream: int) -> None:
    """A stream repeats after 2³² positions, which does a mask no harm."""
    counter, key = u32((position + stream) & 0xFFFF_FFFF), u32(stream >> 24)
    for i in range(len(numbers)):
        bits = _mix(u32(_mix(counter) ^ key))
        numbers[i] = np.float32(np.int32(bits >> u32(8))) * np.float32(2.0**-24)
        counter = u32(counter + u32(1))  # Adding `i` instead would be done in 64 bits, at half the vector width.
