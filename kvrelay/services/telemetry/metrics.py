"""The counters and histograms that a router updates as requests pass through it."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

OUTCOMES = ("completed", "cancelled", "invalid", "overloaded", "unavailable", "timed_out", "error")
REGISTRY = CollectorRegistry()

_BUCKETS_S = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 10, 20, 40, 80, 160, 320, 640),
)


class _TokenHistogram:
    """A histogram of seconds that is cheap enough to update for every token.

    Prometheus's own takes two locks and walks its buckets. This one is for the event loop only.
    """

    def __init__(self, name: str, help_text: str) -> None:
        self._name = f"kvrelay_{name}_seconds"
        self._help_text = help_text
        self._counts = [0] * (len(_BUCKETS_S) + 1)  # The last bucket has no upper bound.
        self._sum_s = 0.0
        REGISTRY.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS_S, seconds)] += 1
        self._sum_s += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = map(floatToGoString, (*_BUCKETS_S, float("inf")))
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._help_text, buckets, self._sum_s)


def _counter(name: str, help_text: str, labels: tuple[str, ...] = ()) -> Counter:
    return Counter(f"kvrelay_{name}", help_text, labels, registry=REGISTRY)


def _seconds(name: str, help_text: str) -> Histogram:
    return Histogram(f"kvrelay_{name}_seconds", help_text, registry=REGISTRY, buckets=_BUCKETS_S)


requests = _counter("requests_total", "Requests that have ended.", labels=("outcome",))
prompt_tokens = _counter("prompt_tokens_total", "Prompt tokens of replies that have begun.")
cached_tokens = _counter("cached_tokens_total", "Prompt tokens that nobody had to compute.")
generated_tokens = _counter("generated_tokens_total", "Tokens that workers have delivered.")
handoff_bytes = _counter("handoff_bytes_total", "Bytes of KV in committed handoffs.")

duration = _seconds("request_duration", "From a completed request's arrival to its end.")
first_token = _seconds("time_to_first_token", "From a request's arrival to a reply's first token.")
token_gap = _TokenHistogram("token_gap", "From one token of a reply to the next.")
queue = _seconds("queue", "The wait before a prompt is computed.")
prefill = _seconds("prefill", "From a prompt's first step to its last.")
transfer = _seconds("transfer", "From a prompt's last step until its last write has landed.")
handoff_write = _seconds("handoff_write", "How long a handoff had a write in flight.")

# Each series starts at zero. If it first appeared at 1, Prometheus would see no increase.
for _outcome in OUTCOMES:
    requests.labels(_outcome)
