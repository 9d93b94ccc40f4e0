"""What /metrics reports."""

from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qwenlet.chat.reply import Reply
from qwenlet.core.errors import ClosedError
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.models import ModelSet

FIRST_TOKEN_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Each gauge's name and meaning, and the field of EngineStats that it adds up over the loaded models.
GAUGES = (
    ("running", "Requests in the batch", "num_running"),
    ("waiting", "Requests in the queue", "num_waiting"),
    ("cache_bytes", "Memory in the KV cache and recurrent states", "cache_bytes"),
    ("drafts_tried", "Drafts checked", "num_drafted"),
    ("drafts_accepted", "Drafts that were right", "num_accepted"),
)


class Metrics:
    """The counters of one server."""

    def __init__(self, models: ModelSet) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._replies = Counter("qwenlet_replies", "Replies, by how they ended", ["finish_reason"], registry=registry)
        self._tokens = Counter("qwenlet_tokens", "Tokens, by kind", ["kind"], registry=registry)
        self._first_token = Histogram(
            "qwenlet_first_token_seconds",
            "From a request to its first token",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        for name, meaning, field in GAUGES:
            Gauge(f"qwenlet_{name}", meaning, registry=registry).set_function(partial(_total, models, field))
        loaded = Gauge("qwenlet_models_loaded", "Models in memory", registry=registry)
        loaded.set_function(lambda: len(models.residents()))

    def record(self, reply: Reply) -> None:
        """Counts a reply that has ended."""
        self._replies.labels(reply.finish_reason).inc()
        for kind in ("prompt", "cached", "completion", "reasoning"):
            self._tokens.labels(kind).inc(getattr(reply.usage, f"{kind}_tokens"))
        if reply.usage.completion_tokens:
            self._first_token.observe(reply.usage.prompt_seconds)


def _total(models: ModelSet, field: str) -> int:
    total = 0
    for resident in models.residents():
        if isinstance(resident.model, LoadedModel):
            with suppress(ClosedError):  # it was unloaded a moment ago
                total += getattr(resident.model.stats(), field)
    return total
