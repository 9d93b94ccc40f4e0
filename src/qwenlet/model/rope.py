"""Rotary position angles."""

import math

import numpy as np

from qwenlet.core.config import RopeConfig
from qwenlet.core.tensors import Floats, Ints


class Rope:
    def __init__(self, config: RopeConfig, rotary_size: int) -> None:
        # In F32 throughout, as in training: at long positions the rounding of an angle is part of the model.
        pairs = np.arange(rotary_size // 2, dtype=np.float32)
        frequencies = 1 / np.float32(config.base) ** (2 * pairs / rotary_size)
        if config.divisors:
            frequencies = frequencies / np.array(config.divisors, np.float32)
        self._amplitude = np.float32(1 + 0.1 * math.log(config.yarn_factor))
        if config.yarn_factor > 1:
            # Pairs that turn over 32 times in the trained context stay, and those that turn under once slow down.
            def pair_turning(times: int) -> float:
                return rotary_size / 2 * math.log(config.trained_context / (2 * math.pi * times), config.base)

            low, high = max(math.floor(pair_turning(32)), 0), min(math.ceil(pair_turning(1)), rotary_size - 1)
            slowed = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
            frequencies = frequencies / config.yarn_factor * slowed + frequencies * (1 - slowed)
        self._frequencies = frequencies.astype(np.float32)
        self._axes = np.arange(len(frequencies)) % 3

    def __call__(self, positions: Ints) -> Floats:
        """[tokens, 3] to [tokens, rotary_size]: cosines, then sines. The pairs take turns at the three axes."""
        angles = positions.take(self._axes, axis=1).astype(np.float32) * self._frequencies
        table: Floats = np.concatenate((np.cos(angles), np.sin(angles)), axis=1)
        table *= self._amplitude
        return table
