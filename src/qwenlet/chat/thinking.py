"""Closes reasoning that would otherwise leave no answer."""

DEFAULT_BUDGET = 8192
MAX_PERIOD = 256  # tokens
LEAST_REPEATS, LEAST_REPEATED_TOKENS = 4, 128  # so that a row of zeros or a phrase said twice is not a loop


def default_budget(max_tokens: int) -> int:
    """Leaves a quarter of the room for the answer, or of a small room, half."""
    return min(DEFAULT_BUDGET, max_tokens - max(max_tokens // 4, min(max_tokens // 2, 256)))


class ThoughtWatch:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._tokens: list[int] = []

    def add(self, token: int) -> None:
        self._tokens.append(token)

    def verdict(self) -> str | None:
        tokens = self._tokens
        if len(tokens) >= self._budget:
            return "budget"
        if len(tokens) % 16 == 0:
            for period in range(1, min(MAX_PERIOD, len(tokens) // LEAST_REPEATS) + 1):
                span = max(LEAST_REPEATS * period, LEAST_REPEATED_TOKENS)
                if (
                    len(tokens) >= span
                    and tokens[-1] == tokens[-1 - period]
                    and tokens[period - span :] == tokens[-span:-period]
                ):
                    return "repetition"
        return None
