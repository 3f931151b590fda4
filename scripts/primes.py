"""The demo's program. It knows nothing of meshd."""

from math import isqrt

BLOCK = 10**6


def count(block: int) -> int:
    """The number of primes in the given block of a million numbers."""
    low, high = max(2, block * BLOCK), (block + 1) * BLOCK
    root = isqrt(high)
    small, sieve = bytearray([1]) * (root + 1), bytearray([1]) * (high - low)
    for prime in range(2, root + 1):
        if small[prime]:
            _strike(small, prime * prime, prime)
            _strike(sieve, max(prime * prime - low, -low % prime), prime)
    return sieve.count(1)


def _strike(sieve: bytearray, first: int, step: int) -> None:
    sieve[first::step] = bytes(len(range(first, len(sieve), step)))
