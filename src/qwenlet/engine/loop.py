"""The engine's thread: schedule, run, record."""

import threading
import time
import traceback
from contextlib import AbstractContextManager, suppress

from qwenlet.cache.pool import Pool
from qwenlet.cache.prefix import PrefixCache
from qwenlet.core.batch import Span
from qwenlet.core.errors import ClosedError, ContextError, Error, RequestError, ResourceError
from qwenlet.core.tensors import Floats
from qwenlet.engine.pictures import Encoder
from qwenlet.engine.request import Job, Request
from qwenlet.engine.sampling import Sampler
from qwenlet.engine.scheduler import CHUNK_TOKENS, Scheduler
from qwenlet.engine.speculation import Drafts, Speculator
from qwenlet.model.decoder import Decoder, SpanOutput


class Engine:
    """`submit` and `close` are safe from any thread. Everything else belongs to the one that runs `step`."""

    def __init__(
        self,
        decoder: Decoder,
        pool: Pool,
        cache: PrefixCache,
        scheduler: Scheduler,
        speculator: Speculator | None,
        context: int,
        num_tokens: int,
    ) -> None:
        """Only ids below `num_tokens` are sampled; the rest pad the embedding."""
        self.decoder, self.pool, self.cache, self.scheduler = decoder, pool, cache, scheduler
        self.speculator, self.context, self._num_tokens = speculator, context, num_tokens
        self.encoder = Encoder()
        self._arrived: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self._stepping = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="qwenlet-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def check(self, request: Request) -> None:
        prompt, vocab_size = request.prompt, self.decoder.config.vocab_size
        if not prompt:
            raise RequestError("The prompt is empty. Give it some text.")
        if len(prompt) + min(request.max_tokens, 1) > self.context:
            raise ContextError(len(prompt), self.context)
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            raise RequestError(f"Token ids must be from 0 to {vocab_size - 1}.")
        if not all(0 <= token < self._num_tokens for token in request.sampling.logit_bias):
            raise RequestError(f"The token ids in logit_bias must be from 0 to {self._num_tokens - 1}.")

    def submit(self, *requests: Request) -> None:
        """Requests that are submitted together arrive in the same step."""
        for request in requests:
            self.check(request)
        jobs = [Job(request, Sampler(request.sampling)) for request in requests]
        with self._changed:
            if self._closed:
                raise ClosedError
            self._arrived += jobs
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def limit_cache(self, size_bytes: int) -> None:
        with self._stepping:
            self.pool.budget_bytes = size_bytes

    def paused(self) -> AbstractContextManager[object]:
        """Within the block no step runs, so another thread may use the decoder."""
        return self._stepping

    @property
    def busy(self) -> bool:
        return bool(self._arrived or self.scheduler.waiting or self.scheduler.running)

    def _serve(self) -> None:
        while self.busy or not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self.busy or self._closed)
            try:
                with self._stepping:
                    self.step()
            except Exception as error:  # no caller may be left waiting
                for job in self.scheduler.running + self.scheduler.waiting:
                    self._finish(job, "error", error)
        self.cache.close()

    def step(self) -> None:
        scheduler = self.scheduler
        with self._changed:
            scheduler.waiting += self._arrived
            self._arrived, closed = [], self._closed
        for job in scheduler.running + scheduler.waiting:
            if job.request.cancelled or closed:
                self._finish(job, "cancelled")
        for job, error in scheduler.make_room():
            self._finish(job, "error", error)
        for job, error in scheduler.admit() if scheduler.waiting else ():
            self._finish(job, "error", error)
        self._encode_pictures()
        if plan := scheduler.plan():
            self._run(plan)

    def _encode_pictures(self) -> None:
        """A job goes on once every picture in its next chunk is encoded. The oldest that waits gets one slice."""
        working = False
        for job in list(self.scheduler.running):
            if not (pictures := job.request.pictures):
                continue
            picture = self.encoder.missing(pictures, job.num_read, job.num_read + CHUNK_TOKENS)
            job.blocked = picture is not None
            if picture and not working:
                working = True
                try:
                    self.encoder.work(pictures.tower, picture)
                except Exception as error:
                    self._finish(job, "error", error)
        if not working:
            self.encoder.drop()

    def _run(self, plan: list[tuple[Job, int]]) -> None:
        jobs = [job for job, _ in plan]
        # Beside a prompt the step is bound by arithmetic already, and drafts would cost full price.
        generating = all(job.num_unread == 1 and job.num_generated for job in jobs)
        speculator = self.speculator if generating else None
        try:
            drafts = speculator.propose(jobs, self._room_for_drafts) if speculator else {}
            spans = [self._span(job, count, drafts.get(job)) for job, count in plan]
            start = time.perf_counter()
            outputs = self.decoder.forward(spans)
        except Exception as error:
            return self._recover(jobs, error)
        if speculator:
            speculator.record_step(len(jobs), sum(span.num_drafts for span in spans), time.perf_counter() - start)
        for job, span, output in zip(jobs, spans, outputs):
            known, first = len(job.tokens), job.num_read
            try:
                reason = self._record(job, span, output)
            except Exception as error:
                self._finish(job, "error", error)
                continue
            if self.speculator and self.speculator.vocabulary:
                self.speculator.vocabulary.observe(job.tokens[first : job.num_read])
            if speculator and job in drafts:
                speculator.record_outcome(drafts[job], job.tokens[known:])
            if reason:
                self._finish(job, reason)
            else:
                self.scheduler.passed(job)

    def _room_for_drafts(self, job: Job, depth: int) -> int:
        depth = min(depth, job.request.max_tokens - job.num_generated - 1, self.context - len(job.tokens) - 1)
        return depth if depth > 0 and self.scheduler.reserve(job, depth) else 0

    def _span(self, job: Job, count: int, drafts: Drafts | None) -> Span:
        assert job.state
        guesses = drafts.tokens if drafts else []
        samples = count == job.num_unread and job.request.max_tokens > 0
        num_logits = max(samples, min(count, job.num_read + count - job.num_scored) if job.request.score else 0)
        span = Span(
            job.state,
            [*job.tokens[job.num_read : job.num_read + count], *guesses],
            len(guesses),
            num_logits + len(guesses),
        )
        if job.request.pictures:
            job.request.pictures.apply(span)
        return span

    def _record(self, job: Job, span: Span, output: SpanOutput) -> str | None:
        """Passes on what a step gave for one job, and returns the reason if the job is over."""
        request, listener = job.request, job.request.listener
        first, last = job.num_read, job.num_read + len(span.tokens) - span.num_drafts
        if first < len(request.prompt):
            scored = min(last, len(request.prompt))
            if request.score and scored > job.num_scored:  # a preempted job reads some tokens twice
                top = last + span.num_drafts - span.num_logits  # the token of the first row
                listener.on_logits(output.logits[job.num_scored - top : scored - top])
                job.num_scored = scored
            listener.on_progress(scored, job.num_cached or 0)
        reason, num_accepted = None, 0
        if last == len(job.tokens):
            reason = None if request.max_tokens else "length"
            guesses = span.tokens[len(span.tokens) - span.num_drafts :]
            while not reason:
                reason = self._generate(job, output.logits[num_accepted - span.num_drafts - 1, : self._num_tokens])
                if reason or num_accepted == len(guesses) or job.tokens[-1] != guesses[num_accepted]:
                    break
                num_accepted += 1
        self.decoder.commit(span, output, num_accepted)
        return reason

    def _generate(self, job: Job, logits: Floats) -> str | None:
        token, allowed, penalize = job.request.listener.steer(logits)
        if token is None:
            token = job.sampler.choose(logits, allowed, penalize)
        job.sampler.record(token)
        job.tokens.append(token)
        if job.request.listener.on_token(token):
            return "stop"
        return "length" if job.num_generated >= job.request.max_tokens or len(job.tokens) >= self.context else None

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """The states of a failed batch are lost. Its jobs start again one at a time, to find the one at fault."""
        if len(jobs) == 1:
            return self._finish(jobs[0], "error", error)
        for job in jobs:
            job.suspect = True
            self.scheduler.preempt(job, keep=False)

    def _finish(self, job: Job, reason: str, error: Exception | None = None) -> None:
        # Without recurrent layers any start of a snapshot can be used, so the end is the place to keep.
        keep = job.request.keep_reply or not job.num_generated or not self.pool.state_bytes
        self.scheduler.remove(job, keep and error is None)
        if isinstance(error, MemoryError):
            error = ResourceError("The machine ran out of memory. Close other programs, or lower --cache-memory.")
        if error:  # a traceback's frames would keep pages alive, so a bug's is kept as text
            if not isinstance(error, Error):
                error.add_note("".join(traceback.format_tb(error.__traceback__)))
            error.__traceback__ = None
        with suppress(Exception):
            job.request.listener.on_finish(reason, error)
