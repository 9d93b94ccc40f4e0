"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qwenlet.chat.reply import Reply
from qwenlet.runtime.loaded import LoadedModel


class Metrics:
    def __init__(self, model: LoadedModel) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._replies = Counter("qwenlet_replies", "Replies, by how they ended", ["finish_reason"], registry=registry)
        self._tokens = Counter("qwenlet_tokens", "Tokens, by kind", ["kind"], registry=registry)
        self._first_token = Histogram(
            "qwenlet_first_token_seconds",
            "From a request to its first token",
            buckets=[0.1, 0.3, 1, 3, 10, 30, 100, 300],
            registry=registry,
        )
        for name, meaning, read in (
            ("running", "Requests in the batch", lambda: model.stats().num_running),
            ("waiting", "Requests in the queue", lambda: model.stats().num_waiting),
            ("cache_bytes", "Memory in pages and states", lambda: model.stats().cache_bytes),
            ("drafts_tried", "Drafts checked", lambda: model.stats().num_drafted),
            (
                "drafts_accepted",
                "Drafts that were right",
                lambda: model.stats().num_accepted,
            ),
        ):
            Gauge(f"qwenlet_{name}", meaning, registry=registry).set_function(read)

    def record(self, reply: Reply) -> None:
        self._replies.labels(reply.finish_reason).inc()
        for kind in ("prompt", "cached", "completion", "reasoning"):
            self._tokens.labels(kind).inc(getattr(reply.usage, f"{kind}_tokens"))
        if reply.usage.completion_tokens:
            self._first_token.observe(reply.usage.prompt_seconds)
