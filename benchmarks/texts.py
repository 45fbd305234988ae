"""Workloads of real text, for speculative decoding.

On random token ids a small model soon repeats itself, which would flatter any n-gram lookup.
"""

import zlib
from collections.abc import Sequence

from kvrelay.bench.target import Target
from kvrelay.bench.workloads import Figures, Timing, throughput

_CODE = """def total_price(basket, prices, discount):
    \"\"\"Adds up a basket, and takes the discount off orders of 100 or more.\"\"\"
    total = 0
    for name, count in basket.items():
        if name not in prices:
            raise KeyError(f"There is no price for {name}")
        if count < 1:
            raise ValueError(f"Cannot buy {count} of {name}")
        total += prices[name] * count
    if total >= 100:
        total -= total * discount
    shipping = 0 if total >= 50 else 4.95
    print(f"{len(basket)} lines cost {total:.2f}, plus {shipping:.2f} for shipping")
    return round(total + shipping, 2)
"""
_LETTER = """Dear residents,
The water in the east wing will be turned off on Tuesday from nine until noon, while the pump in \
the cellar is replaced. Please fill a kettle the evening before, and do not start a washing \
machine on Tuesday morning. The lift will be in use for most of that time, so allow a few extra \
minutes if you depend on it. When the water comes back it may be brown at first: let the cold tap \
run until it is clear. If the work is not finished on Tuesday, we will put a notice on the front \
door and bring bottled water to every floor. The office stays open as usual, and will gladly \
answer any questions about the work.
Thank you for your patience.
"""
_SETTINGS = """server:
  host: staging.example.com
  port: 8443
  workers: 12
  timeout_seconds: 45
database:
  name: orders_staging
  user: reporting
  pool_size: 20
  replicas: [north, south]
logging:
  level: warning
  file: /var/log/staging/orders.log
  keep_days: 14
backup:
  bucket: staging-archive
  schedule: every night at two
  encrypted: true
"""
# Each edit is a text, a word in it, and the word to put in its place.
_EDITS = [(_CODE, "basket", "cart"), (_LETTER, "Tuesday", "Friday"), (_SETTINGS, "staging", "live")]
_OPENINGS = [
    "The lighthouse keeper had not seen a ship for eleven days when",
    "There are three things to know before you plant an orchard. First,",
    "My grandmother never explained why she left the city, but",
]
_REPLY_TOKENS = 112  # Every edited text is longer than this.


async def edit(target: Target) -> Figures:
    """Has the model copy each text with one word replaced, one stream at a time."""
    timings = []
    for text, old, new in _EDITS:
        beginning = text[: text.index(old)] + new
        prompt = f'Original:\n{text}\nThe same, with "{old}" replaced by "{new}":\n{beginning}'
        timings.append(await target.complete(prompt, _REPLY_TOKENS))
    return _figures(timings)


async def story(target: Target) -> Figures:
    """Has the model sample new prose, with nothing to copy, one stream at a time."""
    timings = [
        await target.complete(opening, _REPLY_TOKENS, temperature=1, seed=seed)
        for seed, opening in enumerate(_OPENINGS, start=1)
    ]
    return _figures(timings)


def _figures(timings: Sequence[Timing]) -> Figures:
    text = "".join(timing.text for timing in timings)
    return {"tokens_per_s": throughput(timings), "text_crc": zlib.crc32(text.encode())}


TEXT_WORKLOADS = {"edit": edit, "story": story}
