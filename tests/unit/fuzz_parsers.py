"""Fuzzes the parsers. It needs atheris, and takes its flags, such as -max_total_time=60."""

import sys

import atheris

with atheris.instrument_imports(include=["kvrelay"]):
    from test_parsers import AWKWARD, CALLS, WRITERS, parse

NAMES = [*WRITERS, "named"]


def check(data):
    """Edits valid calls as the input says, since random bytes would never spell their markers."""
    source = atheris.FuzzedDataProvider(data)
    name = source.PickValueInList(NAMES)
    reasoning_format = source.PickValueInList([None, "kimi_k2"])
    options = {key: source.ConsumeBool() for key in ("opened", "cut_off", "only_at_start")}
    size = source.ConsumeIntInRange(1, 9)
    text = WRITERS.get(name, lambda calls: "{}")(CALLS)
    while source.remaining_bytes():
        start = source.ConsumeIntInRange(0, len(text))
        removed = source.ConsumeIntInRange(0, 12)
        new = source.PickValueInList([*AWKWARD, *[""] * len(AWKWARD)])
        text = (
            text[:start] + (new or source.ConsumeUnicodeNoSurrogates(6)) + text[start + removed :]
        )
    whole = parse(text, name, reasoning_format, **options)
    deltas = [text[start : start + size] for start in range(0, len(text), size)]
    assert parse(deltas, name, reasoning_format, **options) == whole, (name, text)
    assert all(isinstance(arguments, dict) for _, arguments in whole.calls), (name, text)
    assert reasoning_format or whole.calls or whole.content == text, (name, text)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
