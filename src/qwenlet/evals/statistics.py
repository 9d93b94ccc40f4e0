"""How far an accuracy, or a difference between two, could be chance."""

import math

Z_95 = 1.959964
SIGNIFICANCE = 0.05


def wilson_interval(num_correct: int, count: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval for a share."""
    share = num_correct / count
    middle = share + Z_95**2 / (2 * count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + (Z_95 / (2 * count)) ** 2)
    scale = 1 + Z_95**2 / count
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)


def mcnemar_p_value(only_first: int, only_second: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test, from the tasks that only one of two models got right."""
    count = only_first + only_second

    def chance(wins: int) -> float:
        log_ways = math.lgamma(count + 1) - math.lgamma(wins + 1) - math.lgamma(count - wins + 1)
        return math.exp(log_ways - count * math.log(2))

    return min(1.0, 2 * sum(map(chance, range(min(only_first, only_second) + 1))))
