"""Finds stop strings and other markers in streamed text, and lets no part of one out."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from weakref import WeakValueDictionary


class StopMatcher:
    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self.stopped = ""  # by this one
        self.rest = ""  # what came after it
        self._automaton = _shared_automaton(tuple(stops))
        self._state = self._automaton.root
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, new: str, *, armed: bool = True) -> str:
        """Returns the text that is safe to send. A stop that ends while unarmed is plain text."""
        automaton = self._automaton
        state = self._state
        if state is automaton.root and automaton.first_characters.isdisjoint(new):
            return new
        text = self._held + new
        for end, character in enumerate(new, len(self._held) + 1):
            state = automaton.step(state, character)
            # The stop that ends first wins, so the result does not depend on how text was split.
            if armed and state.found:
                self.stopped = state.found
                self.rest = text[end:]
                self._held = ""
                self._state = automaton.root
                return text[: end if self._keep_stop else end - len(state.found)]
        self._state = state
        safe = len(text) - state.unfinished
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


class PrefixMatcher:
    """Finds out whether streamed text begins with a marker, after any whitespace."""

    def __init__(self, marker: str) -> None:
        self.found = False
        self.text = ""  # from the first visible character on
        self._marker = marker
        self._space: list[str] = []

    @property
    def space(self) -> str:
        return "".join(self._space)

    def push(self, new: str) -> bool:
        """Returns whether that is now known."""
        visible = new if self.text else new.lstrip()
        self._space.append(new[: len(new) - len(visible)])
        self.text += visible
        self.found = self.text.startswith(self._marker)
        return self.found or not self._marker.startswith(self.text)

    def flush(self) -> str:
        return self.space + self.text


class _State:
    """The longest ending of the text so far with which some stop begins."""

    __slots__ = ("children", "fallback", "first", "found", "last", "length", "unfinished")

    def __init__(self, first: int, last: int, length: int, fallback: "_State | None") -> None:
        self.first = first  # the sorted stops from `first` up to `last` begin with this ending
        self.last = last
        self.length = length
        self.fallback = fallback  # the next shorter such ending
        self.children: dict[str, _State] = {}
        self.found: str = fallback.found if fallback else ""  # the longest stop that ends here
        self.unfinished: int = fallback.unfinished if fallback else 0  # characters to hold back


class _Automaton:
    """Aho-Corasick, so that a character costs the same however many stops there are.

    Its states are made on demand, as most stops never get far.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self.first_characters = frozenset(stop[0] for stop in stops)
        self.root = _State(0, len(stops), 0, None)

    def step(self, state: _State, character: str) -> _State:
        while not (child := state.children.get(character) or self._new_child(state, character)):
            if state.fallback is None:
                return state
            state = state.fallback
        return child

    def _new_child(self, parent: _State, character: str) -> _State | None:
        if parent is self.root and character not in self.first_characters:
            return None
        stops = self._stops
        length = parent.length + 1

        def next_character(stop: str) -> str:
            return stop[length - 1 : length]

        first = bisect_left(stops, character, parent.first, parent.last, key=next_character)
        last = bisect_right(stops, character, first, parent.last, key=next_character)
        if first == last:
            return None
        fallback = self.step(parent.fallback, character) if parent.fallback else self.root
        child = parent.children[character] = _State(first, last, length, fallback)
        if len(stops[first]) == length:
            child.found = stops[first]
        if len(stops[last - 1]) > length:
            child.unfinished = length
        return child


_automata = WeakValueDictionary[tuple[str, ...], _Automaton]()


def _shared_automaton(stops: tuple[str, ...]) -> _Automaton:
    """A request's choices all use one."""
    return _automata.get(stops) or _automata.setdefault(stops, _Automaton(stops))
