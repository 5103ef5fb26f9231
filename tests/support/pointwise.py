"""The pointwise functions that every target must get right, and hard values for them."""

import math

UNARY = """abs neg sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p tanh sigmoid erf
erfc sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil trunc round sign isnan isinf
isfinite nan_to_num logical_not relu"""
BINARY = """add sub mul div maximum minimum lt le gt ge eq ne logical_and logical_or logical_xor
atan2 pow fmod remainder floor_divide"""
SPECIAL = [
    0.0,
    1.0,
    -1.0,
    0.5,
    1.5,
    2.5,
    -2.5,
    1e-20,
    88.5,
    -87.0,
    1e4,
    -1e10,
    3e38,
    math.inf,
    -math.inf,
]
