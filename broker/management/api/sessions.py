"""The console's logins. They live in this process, and end with it."""

import secrets
import time
from typing import Final, NamedTuple

SESSIONS_OF_A_USER_MAX: Final = 100  # A further login ends the oldest.


class Session(NamedTuple):
    user: str
    stamp: str
    ends_s: float


class Sessions:
    def __init__(self, lifetime_s: int) -> None:
        self.lifetime_s = lifetime_s
        self._by_token: dict[str, Session] = {}

    def begin(self, user: str, stamp: str) -> str:
        now_s, token = time.monotonic(), secrets.token_urlsafe(32)
        self._by_token = {known: one for known, one in self._by_token.items() if one.ends_s > now_s}
        self._by_token[token] = Session(user, stamp, now_s + self.lifetime_s)
        for oldest in [known for known, one in self._by_token.items() if one.user == user][
            :-SESSIONS_OF_A_USER_MAX
        ]:
            self.end(oldest)
        return token

    def find(self, token: str) -> Session | None:
        session = self._by_token.get(token)
        return session if session and session.ends_s > time.monotonic() else None

    def end(self, token: str) -> None:
        self._by_token.pop(token, None)
