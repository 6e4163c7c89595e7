"""Count what a user should hear about a source, to say it at every start."""

from collections import Counter

MOST = 20


class Notes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, place: object, advice: str = "") -> None:
        self._counts[what] += 1
        self._first.setdefault(what, f"(first: {place}). {advice}".rstrip())

    def lines(self) -> list[str]:
        lines = [f"{what}: {n:,} {self._first[what]}" for what, n in self._counts.most_common()]
        if len(lines) > MOST:  # as when each speaker's name is a role
            lines[MOST:] = [f"{len(lines) - MOST:,} rarer warnings are not shown."]
        return lines
