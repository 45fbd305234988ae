"""Reads /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """The samples of one reading of /metrics. Names are given without `kvrelay_`."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    @classmethod
    def of(cls, front):
        return cls(front.http.get("/metrics").raise_for_status().text)

    def series(self, name, **labels):
        named = [sample for sample in self.samples if sample.name == f"kvrelay_{name}"]
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def total(self, name, **labels):
        series = self.series(name, **labels)
        assert series, f"there is no kvrelay_{name} with {labels}"
        return sum(sample.value for sample in series)
