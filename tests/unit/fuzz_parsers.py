"""Fuzzes the parsers. It needs atheris, and takes its flags, such as -max_total_time=60."""

import sys

import atheris

with atheris.instrument_imports(include=["kvrelay"]):
    from test_parsers import AWKWARD, CALLS, WRITERS, read

NAMES = [*WRITERS, "named"]


def check(data):
    """The input edits a sound call, since random bytes would never spell its markers."""
    source = atheris.FuzzedDataProvider(data)
    name, thought = source.PickValueInList(NAMES), source.PickValueInList([None, "kimi_k2"])
    options = {key: source.ConsumeBool() for key in ("opened", "cut_off", "only_first")}
    size = source.ConsumeIntInRange(1, 9)
    text = WRITERS.get(name, lambda calls: "{}")(CALLS)
    while source.remaining_bytes():
        at, cut = source.ConsumeIntInRange(0, len(text)), source.ConsumeIntInRange(0, 12)
        new = source.PickValueInList([*AWKWARD, *[""] * len(AWKWARD)])
        text = text[:at] + (new or source.ConsumeUnicodeNoSurrogates(6)) + text[at + cut :]
    whole = read(text, name, thought, **options)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert read(pieces, name, thought, **options) == whole, (name, text)
    assert all(isinstance(arguments, dict) for _, arguments in whole[2]), (name, text)
    assert thought or whole[2] or whole[1] == text, (name, text)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
