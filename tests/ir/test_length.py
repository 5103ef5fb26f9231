"""Length arithmetic."""

import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tickwise.ir import TIME, length

TOTALS = np.arange(1, 3000)
BY_NUMBER = [operator.add, operator.mul, operator.floordiv, operator.mod]
BY_LENGTH = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (length.maximum, np.maximum),
    (length.minimum, np.minimum),
]


def grown(smaller):
    """Pairs of a length and its values, worked out without it."""
    scaled = st.builds(
        lambda f, a, n: (f(a[0], n), f(a[1], n)),
        st.sampled_from(BY_NUMBER),
        smaller,
        st.sampled_from([-7, -1, 2, 3, 4]),
    )
    joined = st.builds(
        lambda f, a, b: (f[0](a[0], b[0]), f[1](a[1], b[1])),
        st.sampled_from(BY_LENGTH),
        smaller,
        smaller,
    )
    return scaled | joined


@given(
    st.recursive(
        st.sampled_from([(TIME, TOTALS), (5, TOTALS * 0 + 5), (TIME - 9, TOTALS - 9)]),
        grown,
        max_leaves=6,
    )
)
def test_lengths_compute_like_integers(pair):
    size, expected = pair
    assert np.array_equal(length.values(size, TOTALS), expected)
    if length.rate(size) >= 0:
        assert length.never_negative(size) == (expected.min() >= 0)
