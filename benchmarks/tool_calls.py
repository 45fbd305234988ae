"""Measures the CPU time that the tool-call parsers take for long calls, and for hostile text.

Each text is fed four characters at a time. If time is in proportion to length, the time for a
kilobyte is the same at every size.
"""

import argparse
import time

from benchmarks import command
from support.replies import WRITERS, in_pieces, long_texts, new_parser


def seconds_to_parse(parser_name: str, text: str) -> float:
    deltas = in_pieces(text, 4)
    parser = new_parser(parser_name)
    start = time.process_time()
    for delta in deltas:
        parser.push(delta)
    parser.finish(cut_off=False)
    return time.process_time() - start


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    arguments.add_argument("--kilobytes", nargs="+", type=int, default=[25, 100, 400])
    options = arguments.parse_args()

    print(
        f"{'ms of CPU time':36}" + "".join(f"{size:7} KB" for size in options.kilobytes), " growth"
    )
    for key in options.formats:
        parser_name, _ = WRITERS[key]
        for case, write_text in long_texts(key).items():
            texts = [write_text(size * 1000) for size in options.kilobytes]
            times = [seconds_to_parse(parser_name, text) for text in texts]
            # This is 1 for linear time. It would be 16 for quadratic time, at the default sizes.
            growth = (times[-1] / len(texts[-1])) / (times[0] / len(texts[0]))
            row = "".join(f"{seconds * 1000:10.0f}" for seconds in times)
            print(f"{key:14}{case:22}{row}{growth:8.2f}", flush=True)


if __name__ == "__main__":
    command.run(main)
