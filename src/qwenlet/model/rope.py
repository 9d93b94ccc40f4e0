"""Rotary position angles."""

import math

import numpy as np

from qwenlet.core.config import RopeConfig
from qwenlet.core.tensors import Floats, Ints


class Rope:
    """Gives the rotation of each token. All is in F32, as in training: a long position's rounding is in the model."""

    def __init__(self, config: RopeConfig, rotary_size: int) -> None:
        pairs = np.arange(rotary_size // 2, dtype=np.float32)
        frequencies = 1 / np.float32(config.base) ** (2 * pairs / rotary_size)
        if config.divisors:
            frequencies = frequencies / np.array(config.divisors, np.float32)
        if config.yarn_factor > 1:
            slowed = _share_slowed(config, rotary_size, pairs)
            frequencies = frequencies / config.yarn_factor * slowed + frequencies * (1 - slowed)
        self.frequencies = frequencies.astype(np.float32)
        self.amplitude = np.float32(1 + 0.1 * math.log(config.yarn_factor))
        self.axes = np.arange(len(frequencies)) % 3

    def __call__(self, positions: Ints) -> Floats:
        """[tokens, 3] to [tokens, rotary_size]: cosines, then sines. The pairs take turns at the three axes."""
        angles = positions.take(self.axes, axis=1).astype(np.float32) * self.frequencies
        table: Floats = np.concatenate((np.cos(angles), np.sin(angles)), axis=1)
        table *= self.amplitude
        return table


def _share_slowed(config: RopeConfig, rotary_size: int, pairs: Floats) -> Floats:
    """YaRN's ramp: pairs that turn over 32 times in the trained context stay, and those that turn under once slow."""

    def pair_turning(times: int) -> float:
        return rotary_size / 2 * math.log(config.trained_context / (2 * math.pi * times), config.base)

    low = max(math.floor(pair_turning(32)), 0)
    high = min(math.ceil(pair_turning(1)), rotary_size - 1)
    share: Floats = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
    return share
