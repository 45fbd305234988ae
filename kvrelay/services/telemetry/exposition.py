"""Renders a router's metrics and its workers' states in Prometheus's text format.

Every series names the process that counts it, by an id that is new at each start. So no counter
ever falls, and the texts of several routers can be joined without adding anything up.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.telemetry.metrics import REGISTRY


class _FieldMetric(NamedTuple):
    """A metric whose value is read from a field of a message at each scrape."""

    name: str
    field: str
    help: str


# These read fields of RequestCounts.
_ROUTER_METRICS = (
    _FieldMetric("requests_open", "open", "Replies that have not ended."),
    _FieldMetric("requests_queued", "queued", "Open replies without a token so far."),
    _FieldMetric("resumes_total", "resumed", "Requests that came here from a lost router."),
    _FieldMetric("migrations_total", "migrations", "Moves from one decode worker to another."),
    _FieldMetric(
        "handovers_total", "handovers", "Replies that a draining worker gave away with their KV."
    ),
    _FieldMetric(
        "prefill_retries_total", "prefill_retries", "Prompts started again after a failed handoff."
    ),
)
# These read fields of WorkerInfo.
_WORKER_METRICS = (
    _FieldMetric("running", "running", "Requests that the worker is computing."),
    _FieldMetric("waiting", "waiting", "Requests that wait for the worker, or for their handoff."),
    _FieldMetric("kv_cache_usage", "kv_cache_usage", "The share of the fullest pool that is held."),
    _FieldMetric(
        "prompt_tokens_total", "prompt_tokens_computed", "Prompt tokens that the worker computed."
    ),
    _FieldMetric(
        "preemptions_total", "preemptions", "Requests that lost their pages to older ones."
    ),
    _FieldMetric("sent_bytes_total", "transfer.bytes_sent", "KV handed off to other workers."),
    _FieldMetric(
        "received_bytes_total", "transfer.bytes_received", "KV handed off to this worker."
    ),
    _FieldMetric("fences_total", "transfer.fences", "Times that a stalled writer was cut off."),
)
# These read fields of TierInfo.
_TIER_METRICS = (
    _FieldMetric("pages", "pages", "Pages that the tier holds."),
    _FieldMetric("bytes", "bytes", "Bytes that the tier holds."),
    _FieldMetric("capacity_bytes", "capacity_bytes", "Bytes that the tier may hold."),
    _FieldMetric("hits_total", "hits", "Pages that were found in the tier, and not computed."),
    _FieldMetric("read_bytes_total", "bytes_read", "KV copied from the tier into the pool."),
    _FieldMetric("written_bytes_total", "bytes_written", "KV copied from the pool into the tier."),
    _FieldMetric("failures_total", "failures", "Reads and writes that failed or were late."),
)
_AUDIT_RESULTS = ("matched", "mismatched", "skipped")
_ROLES = ("prefill", "decode")
_WORKER_STATES = ("ready", "draining", "refused", "lost")
_PAGE_STATES = ("free", "cached", "used", "quarantined")


@dataclass
class _FixedCollector:
    """Presents metrics that are already collected in the form that `generate_latest` takes."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(
    router_id: str,
    counts: inference_pb2.RequestCounts,
    audits: inference_pb2.AuditCounts,
    redis_up: bool | None,
    workers: Sequence[inference_pb2.WorkerInfo] | None,
) -> str:
    """Returns one router's answer to a scrape.

    `redis_up` is None for a router without Redis, and `workers` is None if they were not asked for.
    """
    families = [*_recorded_metrics(router_id), *_router_state(router_id, counts, redis_up)]
    families += _audits(router_id, audits)
    if workers is not None:
        families.append(_worker_counts(workers))
        # A worker that did not answer has only zeros, which would look like counters being reset.
        answering = [worker for worker in workers if worker.HasField("blocks")]
        families += _worker_states(answering)
        families += _worker_tiers(answering)
    return generate_latest(_FixedCollector(families)).decode()


def _recorded_metrics(router_id: str) -> Iterator[Metric]:
    """Yields the counters and histograms of `metrics`, labelled with this router."""
    for family in REGISTRY.collect():
        family.samples = [
            sample._replace(labels=sample.labels | {"router": router_id})
            for sample in family.samples
            if not sample.name.endswith("_created")
        ]
        yield family


def _router_state(
    router_id: str, counts: inference_pb2.RequestCounts, redis_up: bool | None
) -> Iterator[Metric]:
    for metric in _ROUTER_METRICS:
        family = _family(metric.name, metric.help, labels=["router"])
        family.add_metric([router_id], getattr(counts, metric.field))
        yield family
    if redis_up is not None:
        family = _family("redis_up", "Whether the router reaches Redis.", labels=["router"])
        family.add_metric([router_id], redis_up)
        yield family


def _audits(router_id: str, audits: inference_pb2.AuditCounts) -> Iterator[Metric]:
    family = _family("audits_total", "Audits that have ended.", labels=["router", "result"])
    for result in _AUDIT_RESULTS:
        family.add_metric([router_id, result], getattr(audits, result))
    yield family

    family = _family("audits_open", "Audits that wait for a replay.", labels=["router"])
    family.add_metric([router_id], audits.open)
    yield family


def _worker_counts(workers: Sequence[inference_pb2.WorkerInfo]) -> Metric:
    family = _family("workers", "Workers by role and state.", labels=["role", "state"])
    counts = Counter((worker.role, worker.state) for worker in workers)
    for role in _ROLES:
        for state in _WORKER_STATES:
            family.add_metric([role, state], counts[role, state])
    return family


def _worker_states(workers: Sequence[inference_pb2.WorkerInfo]) -> Iterator[Metric]:
    for metric in _WORKER_METRICS:
        family = _family(f"worker_{metric.name}", metric.help, labels=["worker", "role"])
        for worker in workers:
            family.add_metric([worker.id, worker.role], attrgetter(metric.field)(worker))
        yield family

    family = _family(
        "worker_pages", "The pages of a KV pool by state.", labels=["worker", "role", "state"]
    )
    for worker in workers:
        for state in _PAGE_STATES:
            family.add_metric([worker.id, worker.role, state], getattr(worker.blocks, state))
    yield family


def _worker_tiers(workers: Sequence[inference_pb2.WorkerInfo]) -> Iterator[Metric]:
    for metric in _TIER_METRICS:
        name = f"worker_tier_{metric.name}"
        family = _family(name, metric.help, labels=["worker", "role", "tier"])
        for worker in workers:
            for tier, info in sorted(worker.tiers.items()):
                family.add_metric([worker.id, worker.role, tier], getattr(info, metric.field))
        yield family


def _family(
    name: str, help_text: str, *, labels: Sequence[str]
) -> CounterMetricFamily | GaugeMetricFamily:
    """Returns an empty counter if the name ends in _total, and otherwise an empty gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"kvrelay_{name}", help_text, labels=labels)
