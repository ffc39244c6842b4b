"""Switches a draft off where it loses, by timing it against plain decoding in the running loop.

A tree needs more experts than one token does. What those cost depends on the text and on the caches, so it
cannot be measured beforehand.
"""

_TRIAL_PASSES = 6
_MOST_PASSES = 384


class Governor:
    """The two ways take turns. The slower gets a short trial, and the faster ever longer turns."""

    def __init__(self) -> None:
        self.drafts = False
        self._turns = {False: _TRIAL_PASSES, True: _TRIAL_PASSES}
        self._token_s: dict[bool, float] = {}
        self._passes: list[tuple[float, int]] = []

    def record(self, elapsed_s: float, tokens: int) -> None:
        self._passes.append((elapsed_s, tokens))
        if len(self._passes) < self._turns[self.drafts]:
            return
        # The latest passes, as the caches warm up; but not the slowest, which may have compiled a kernel.
        times_s, counts = zip(*sorted(self._passes[-4 * _TRIAL_PASSES :])[:-1], strict=True)
        self._token_s[self.drafts] = sum(times_s) / sum(counts)
        if len(self._token_s) == len(self._turns):
            faster = min(self._token_s, key=self._token_s.__getitem__)
            self._turns = {faster: min(_MOST_PASSES, 2 * self._turns[faster]), not faster: _TRIAL_PASSES}
        self.drafts, self._passes = not self.drafts, []
