"""Fuzzes the parsers. It needs atheris, and takes its flags, such as -max_total_time=60."""

import sys

import atheris

with atheris.instrument_imports(include=["kvrelay"]):
    from test_tool_calls import AWKWARD, CALLS

    from kvrelay.text.parts import CallStart
    from support.replies import FORMATS, WRITERS, Message, check_contract, in_pieces, parts_of


def check(data):
    """Edits valid calls as the input says, since random bytes would never spell their markers."""
    source = atheris.FuzzedDataProvider(data)
    name, write = source.PickValueInList(list(WRITERS.values()))
    reasoning_format = source.PickValueInList([None, None, "kimi_k2", "gemma4"])
    options = {key: source.ConsumeBool() for key in ("opened", "cut_off", "only_at_start")}
    options["stops"] = source.PickValueInList([(), (), ("\n\n", "]}")])
    size = source.ConsumeIntInRange(1, 9)
    insertions = [*AWKWARD, *FORMATS[name].markers]
    text = write(CALLS)
    while source.remaining_bytes():
        start = source.ConsumeIntInRange(0, len(text))
        removed = source.ConsumeIntInRange(0, 12)
        new = source.PickValueInList([*insertions, *[""] * len(insertions)])
        text = (
            text[:start] + (new or source.ConsumeUnicodeNoSurrogates(6)) + text[start + removed :]
        )

    whole = parts_of(text, name, reasoning_format, **options)
    check_contract(whole)
    assert parts_of(in_pieces(text, size), name, reasoning_format, **options) == whole, (name, text)
    has_only_prose = not any(isinstance(part, CallStart) for part in whole)
    if has_only_prose and not (reasoning_format or options["stops"] or name == "openai"):
        assert Message.of(whole).content == text, (name, text)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
