"""Finds stop strings and other markers in streamed text, without sending any part of one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from weakref import WeakValueDictionary


class StopMatcher:
    """Passes text on up to the first stop string, and holds back whatever may become one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        # A stop string that ends while this is false, as before `min_tokens`, is plain text.
        self.armed = True
        self.matched_stop = ""  # the stop string that was found
        self.text_after_stop = ""
        self._automaton = _shared_automaton(tuple(stops))
        self._state = self._automaton.root
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, delta: str) -> str:
        """Returns the text that is safe to send."""
        automaton = self._automaton
        state = self._state
        if state is automaton.root and automaton.first_characters.isdisjoint(delta):
            return delta
        text = self._held + delta
        for end, character in enumerate(delta, len(self._held) + 1):
            state = automaton.step(state, character)
            # The stop that ends first wins, so the result does not depend on how text was split.
            if self.armed and state.matched_stop:
                self.matched_stop = state.matched_stop
                self.text_after_stop = text[end:]
                self._held = ""
                self._state = automaton.root
                return text[: end if self._keep_stop else end - len(state.matched_stop)]
        self._state = state
        safe_chars = len(text) - state.held_chars
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def flush(self) -> str:
        """Returns the text that is being held back. No stop string spans this point."""
        held = self._held
        self._held = ""
        self._state = self._automaton.root
        return held


class PrefixMatcher:
    """Finds out whether streamed text begins with one of some markers, after any whitespace."""

    def __init__(self, *markers: str) -> None:
        self.matched = False
        self.text = ""  # all that follows the leading whitespace
        self._markers = markers
        self._whitespace: list[str] = []

    @property
    def leading_whitespace(self) -> str:
        return "".join(self._whitespace)

    def push(self, delta: str) -> bool:
        """Returns whether enough text has come for `matched` to be final."""
        visible = delta if self.text else delta.lstrip()
        self._whitespace.append(delta[: len(delta) - len(visible)])
        self.text += visible
        self.matched = self.text.startswith(self._markers)
        return self.matched or not any(marker.startswith(self.text) for marker in self._markers)

    def flush(self) -> str:
        """Returns all the text that was pushed."""
        return self.leading_whitespace + self.text


class _State:
    """Stands for the longest suffix of the text so far that is a prefix of some stop string."""

    __slots__ = ("children", "end", "fallback", "held_chars", "length", "matched_stop", "start")

    def __init__(self, start: int, end: int, length: int, fallback: "_State | None") -> None:
        # The stop strings that have this prefix are sorted_stops[start:end].
        self.start = start
        self.end = end
        self.length = length  # of the prefix
        self.fallback = fallback  # the state of the next shorter suffix; None at the root
        self.children: dict[str, _State] = {}
        # The longest stop string that ends here, if any does.
        self.matched_stop: str = fallback.matched_stop if fallback else ""
        # The length of the longest suffix that more text could turn into a stop string.
        self.held_chars: int = fallback.held_chars if fallback else 0


class _Automaton:
    """An Aho-Corasick automaton, with which a character costs the same for any number of stops.

    States are made on demand, because text seldom gets far into a stop string.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted_stops = sorted(stops)
        self.first_characters = frozenset(stop[0] for stop in stops)
        self.root = _State(start=0, end=len(stops), length=0, fallback=None)

    def step(self, state: _State, character: str) -> _State:
        """Returns the state after one more character."""
        while True:
            child = state.children.get(character) or self._new_child(state, character)
            if child:
                return child
            if state.fallback is None:
                return state
            state = state.fallback

    def _new_child(self, parent: _State, character: str) -> _State | None:
        """Returns None if no stop string continues the parent's prefix with this character."""
        if parent is self.root and character not in self.first_characters:
            return None
        stops = self._sorted_stops
        length = parent.length + 1

        def next_character(stop: str) -> str:
            return stop[length - 1 : length]

        start = bisect_left(stops, character, parent.start, parent.end, key=next_character)
        end = bisect_right(stops, character, start, parent.end, key=next_character)
        if start == end:
            return None
        fallback = self.step(parent.fallback, character) if parent.fallback else self.root
        child = _State(start, end, length, fallback)
        parent.children[character] = child
        # A stop string that is exactly this prefix sorts before those that go on.
        if len(stops[start]) == length:
            child.matched_stop = stops[start]
        if len(stops[end - 1]) > length:
            child.held_chars = length
        return child


_automata = WeakValueDictionary[tuple[str, ...], _Automaton]()


def _shared_automaton(stops: tuple[str, ...]) -> _Automaton:
    """Returns one automaton for all matchers with these stops, such as a request's choices."""
    return _automata.get(stops) or _automata.setdefault(stops, _Automaton(stops))
