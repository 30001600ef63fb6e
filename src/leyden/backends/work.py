"""What a profile is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """Of one op, over all its calls."""

    seconds: float = 0
    bytes: float = 0  # of weights and state, which come from memory
    macs: float = 0
    arithmetic: str = "float32"

    def __add__(self, other: "Work") -> "Work":
        return Work(self.seconds + other.seconds, self.bytes + other.bytes, self.macs + other.macs, other.arithmetic)

    def against(self, ceilings: dict[str, float]) -> dict[str, str | float]:
        """Its limit, the slower of its bytes and its arithmetic, and how near it comes. Empty if neither is known."""
        least_seconds, limit = max(
            (self.bytes / ceilings["read"], "read"), (self.macs / ceilings[self.arithmetic], self.arithmetic)
        )
        return {"limit": limit, "share_of_ceiling": least_seconds / self.seconds} if least_seconds else {}
