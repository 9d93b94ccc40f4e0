"""A saved prefix, and the rules for how long it is worth its memory.

Every snapshot costs about the same, a recurrent state and a part-filled page, however few tokens it saves. The
chance that it is used again falls with each newer one, so the older it is, the more it has to save.
"""

from dataclasses import dataclass, field

from qwenlet.core.batch import SequenceState
from qwenlet.core.tensors import Ints

ALWAYS_KEPT = 6  # the most recently used, so that the next turn of even the shortest chat is a hit
EXPECTED_BONUS_TOKENS = 512  # for a snapshot that there is reason to expect a hit on
SHORTEST_LIFE_SECONDS = 15 * 60
LONGEST_LIFE_SECONDS = 8 * 3600


@dataclass(eq=False)
class Snapshot:
    """The state of a sequence after some tokens."""

    tokens: Ints
    state: SequenceState  # frozen
    used_at: float  # by time.monotonic
    in_conversation: bool = False  # its prompt went on from an earlier one, so another is likely to follow
    num_hits: int = 0
    ancestors: list["Snapshot"] = field(default_factory=list)  # those whose tokens begin its own
    num_descendants: int = 0
    overlaps: dict[int, int] = field(default_factory=dict)  # by id(): its common prefix with those that can be cut back

    @property
    def is_shared(self) -> bool:
        """Whether several prompts have started from it, as from a system prompt."""
        return self.num_hits > 1

    @property
    def worth(self) -> int:
        """The tokens of prefill that a hit saves over the next best snapshot, and a bonus if a hit is likely.

        The end of a conversation is where it goes on, so it is credited with all that is the conversation's own.
        """
        fallbacks = [len(other.tokens) for other in self.ancestors if self.num_descendants or other.is_shared]
        saved = len(self.tokens) - max([0, *fallbacks, *self.overlaps.values()])
        awaits_next_turn = self.in_conversation and not self.num_hits
        if awaits_next_turn or self.is_shared:
            return saved + EXPECTED_BONUS_TOKENS
        return saved

    def relate_to(self, other: "Snapshot", shared: int, can_cut_back: bool) -> None:
        """Takes note of another snapshot, with which it has `shared` tokens in common."""
        if shared == len(other.tokens):
            self.ancestors.append(other)
            other.num_descendants += 1
        if can_cut_back:
            self.overlaps[id(other)] = shared

    def forget(self, other: "Snapshot") -> None:
        """Undoes `relate_to`."""
        if other in self.ancestors:
            self.ancestors.remove(other)
            other.num_descendants -= 1
        self.overlaps.pop(id(other), None)

    def deserves(self, rank: int) -> bool:
        """Whether it is worth keeping as the snapshot that was used `rank`-th most recently, counted from 1."""
        return rank <= ALWAYS_KEPT or self.worth >= rank * rank / 2

    def has_expired(self, now: float) -> bool:
        """Whether it has been unused for too long. Each token of its worth gives it another second."""
        return now - self.used_at > min(SHORTEST_LIFE_SECONDS + self.worth, LONGEST_LIFE_SECONDS)
