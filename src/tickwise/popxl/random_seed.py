"""Seeds for the random ops."""

import numpy as np

MAX_UINT64 = 2**64 - 1


def _check_range(what: str, number: int, most: int) -> int:
    if not 0 <= number <= most:
        raise ValueError(f"{what} must lie between 0 and {most}, got {number}")
    return int(number)


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high word, then the low one."""
    return divmod(_check_range("the number", num, MAX_UINT64), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    return _check_range("each word", a, 2**32 - 1) << 32 | _check_range("each word", b, 2**32 - 1)


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Independent seed tensors, on an axis for each of the last three counts that is above 1."""
    words = [
        word
        for name, number in (("seed", seed), ("offset", offset))
        for word in uint64_to_two_uint32(_check_range(name, number, MAX_UINT64))
    ]
    counts = batches_per_step, gradient_accumulation_factor, replicas
    state = np.random.SeedSequence(words).generate_state(2 * int(np.prod(counts)))
    return state.reshape(*(count for count in counts if count != 1), 2)
