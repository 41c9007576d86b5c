"""/metrics. Every figure is read from the database, so any API process reports the whole service."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..protocol.states import DeliveryState, Status
from ..store import models, reports, standbys
from ..store.database import Database
from .dependencies import Db

router = APIRouter(tags=["service"])

WORKER_COUNTERS = {
    "prompt_tokens": "Prompt tokens that the worker has read, cached ones included.",
    "cached_tokens": "Prompt tokens that were found in the prefix cache.",
    "generated_tokens": "Tokens that the worker has generated.",
    "lease_losses": "Leases that ran out and went to another worker.",
    "engine_restarts": "Times that the worker's engine crashed or hung.",
}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(database: Db) -> PlainTextResponse:
    """In Prometheus's text format."""
    return PlainTextResponse(generate_latest(_Service(database)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class _Service(Collector):
    database: Database

    def collect(self) -> Iterator[Metric]:
        database = self.database
        known = models.list_all(database)
        live = {model.name: model.live_workers for model in known}
        backlog = dict.fromkeys(live, 0) | reports.backlog_rows(database)
        jobs = dict.fromkeys(map(str, Status), 0) | reports.jobs_by_status(database)
        deliveries = dict.fromkeys(map(str, DeliveryState), 0) | reports.deliveries_by_state(database)
        yield _gauge("backlog_rows", "Rows that are waiting or running.", "model", backlog)
        yield _gauge("live_workers", "Workers with a recent heartbeat.", "model", live)
        yield _gauge("jobs", "Jobs that are not deleted.", "status", jobs)
        yield _gauge("webhook_deliveries", "Deliveries in the log.", "status", deliveries)
        failures = reports.failed_attempts(database)
        yield GaugeMetricFamily(
            "batchyard_webhook_failures", "Failed attempts in the delivery log.", failures
        )
        yield from self._worker_metrics()
        yield from self._on_demand_metrics([model for model in known if model.source])

    def _on_demand_metrics(self, listed: Sequence[models.Model]) -> Iterator[Metric]:
        failing = {model.name: int(model.load_error is not None) for model in listed}
        yield _gauge("load_failed", "1 if the last load of a listed model failed.", "model", failing)
        live = standbys.list_live(self.database)
        yield GaugeMetricFamily("batchyard_on_demand_workers", "Live workers that load any model.", len(live))
        loads = CounterMetricFamily("batchyard_model_loads", "Models that it has loaded.", labels=["worker"])
        for standby in live:
            loads.add_metric([standby.id], standby.loads)
        yield loads

    def _worker_metrics(self) -> Iterator[Metric]:
        labels = ["model", "worker"]
        rate = GaugeMetricFamily("batchyard_tokens_per_second", "Prompt and generated tokens.", labels=labels)
        fill = GaugeMetricFamily("batchyard_batch_fill", "The share of the batch in use.", labels=labels)
        counters = {
            name: CounterMetricFamily(f"batchyard_{name}", text, labels=labels)
            for name, text in WORKER_COUNTERS.items()
        }
        for worker in reports.list_workers(self.database):
            if worker.live:
                place, stats = [worker.model, worker.id], worker.stats
                rate.add_metric(place, stats["tokens_per_second"])
                fill.add_metric(place, stats["running"] / max(stats["capacity"], 1))
                for name, counter in counters.items():
                    counter.add_metric(place, stats[name])
        yield from (rate, fill, *counters.values())


def _gauge(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(f"batchyard_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
