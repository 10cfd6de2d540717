"""Random numbers that depend only on their input, so that every worker and device draws the same ones."""

from typing import TypeVar

import numpy as np
from torch import Tensor

Values = TypeVar("Values", Tensor, np.ndarray)

# SplitMix64's odd multipliers.
FIRST = -0x61C8864680B583EB
SECOND = -0x40A7B892E31B1A47


def scramble(values: Values) -> Values:
    """31 well-mixed bits of each int64."""
    values = values * FIRST
    values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * SECOND
    return (values >> 33) & 0x7FFFFFFF
