"""The engine's thread: schedule, run, record."""

import itertools
import threading
import time
import traceback
from contextlib import AbstractContextManager, suppress

from qwenlet.cache.pool import Pool
from qwenlet.cache.prefix import PrefixCache
from qwenlet.core.batch import Span
from qwenlet.core.errors import ClosedError, ContextError, Error, RequestError, ResourceError
from qwenlet.core.vision import Picture
from qwenlet.engine.chunks import CHUNK_TOKENS, Plan
from qwenlet.engine.pictures import Encoder
from qwenlet.engine.request import Job, Request
from qwenlet.engine.scheduler import CacheTooSmall, Failures, Scheduler
from qwenlet.engine.spans import generate, report_prefill, span_for
from qwenlet.engine.speculation import Speculator
from qwenlet.engine.turns import turns_on
from qwenlet.model.decoder import Decoder, SpanOutput

TIDY_SECONDS = 5  # between two looks at the free memory and at the ages of snapshots and replies, while there are any

_groups = itertools.count()  # one series, so that jobs of different models can be compared


class Engine:
    """Runs requests as one batch, which they join and leave at every step.

    `check`, `submit`, `paused` and `close` are safe from any thread. Everything else belongs to the
    one that runs `step`.
    """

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
        self.decoder = decoder
        self.pool = pool
        self.cache = cache
        self.scheduler = scheduler
        self.speculator = speculator
        self.context = context
        self.encoder = Encoder()
        self._num_tokens = num_tokens
        self._next_tidy = 0.0
        self._turns = turns_on(decoder.backend)
        self._thread = threading.Thread(target=self._serve, name="qwenlet-engine", daemon=True)

        self._changed = threading.Condition()  # guards the next two
        self._arrived: list[Job] = []
        self._closed = False

    def start(self) -> None:
        """Starts the thread that runs the steps."""
        self._thread.start()

    def check(self, request: Request) -> None:
        """Raises for a request that cannot be run. Its time grows with the prompt, so `submit` leaves it to callers."""
        self._check_length(request)
        vocab_size = self.decoder.config.vocab_size
        if min(request.prompt) < 0 or max(request.prompt) >= vocab_size:
            raise RequestError(f"Token ids must be from 0 to {vocab_size - 1}.")
        if not all(0 <= token < self._num_tokens for token in request.sampling.logit_bias):
            raise RequestError(f"The token ids in logit_bias must be from 0 to {self._num_tokens - 1}.")
        if len(request.prompt) > self.pool.most_tokens:
            raise CacheTooSmall(len(request.prompt), self.pool)

    def submit(self, *requests: Request) -> None:
        """Queues requests. They arrive in the same step, and share one caller's part of the streams."""
        for request in requests:
            self._check_length(request)
        with self._changed:
            if self._closed:
                raise ClosedError
            group = next(_groups)
            self._arrived += [Job(request, group) for request in requests]
            self._changed.notify()

    def close(self) -> None:
        """Cancels every request, and waits until the thread has ended."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def paused(self) -> AbstractContextManager[None]:
        """Within the block no step runs on the backend, so another thread may use the decoder."""
        return self._turns.gate

    @property
    def busy(self) -> bool:
        # In this order, since another model's engine may move a job from `running` to `waiting` meanwhile.
        return bool(self._arrived or self.scheduler.running or self.scheduler.waiting)

    @property
    def longest_sequence(self) -> int:
        """The most tokens in a prompt and its reply: the context, or fewer if the cache budget holds fewer."""
        return min(self.context, self.pool.most_tokens)

    def step(self) -> None:
        """Lets jobs leave and join, and takes the running ones through the model once."""
        scheduler = self.scheduler
        if self._arrived:
            self._take_arrivals()
        for job in scheduler.running + scheduler.waiting:
            if job.request.cancelled or self._closed:
                self._finish(job, "cancelled")
        self._fail(scheduler.make_room())
        if scheduler.waiting:
            self._fail(scheduler.admit())
        self._encode_pictures()
        plan = scheduler.plan()
        if plan:
            self._run(plan)

    def _check_length(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty. Give it some text.")
        if len(request.prompt) + min(request.max_tokens, 1) > self.context:
            raise ContextError(len(request.prompt), self.context)

    def _serve(self) -> None:
        with self._turns.joined_by(self.scheduler):
            while self.busy or not self._closed:
                with self._changed:
                    timeout = TIDY_SECONDS if self._holds_old_text() else None
                    self._changed.wait_for(lambda: self.busy or self._closed, timeout)
                self._turns.take(self._guarded_step)
        self.cache.close()

    def _holds_old_text(self) -> bool:
        """Whether there are snapshots or replies that will expire."""
        return bool(self.cache.num_snapshots or (self.speculator and self.speculator.replies.num_tokens))

    def _guarded_step(self) -> bool:
        """Runs a step, and says whether there is more to do now, and not only when another model frees memory."""
        try:
            self.step()
            now = time.monotonic()
            if now >= self._next_tidy:
                self._next_tidy = now + TIDY_SECONDS
                self.cache.tidy(now)
                if self.speculator:
                    self.speculator.replies.tidy(now)
        except Exception as error:  # no caller may be left waiting
            self._fail([(job, error) for job in self.scheduler.running + self.scheduler.waiting])
        return bool(self.scheduler.running)

    def _take_arrivals(self) -> None:
        with self._changed:
            arrived = list(self._arrived)
        failures = self.scheduler.add(arrived)
        with self._changed:  # only now, so that `busy` never flickers
            del self._arrived[: len(arrived)]
        self._fail(failures)

    def _encode_pictures(self) -> None:
        """Blocks each job that lacks a picture of its next chunk, and encodes one slice for one of them."""
        missing: dict[Job, Picture] = {}
        for job in self.scheduler.running:
            if not job.request.pictures:
                continue
            placed = job.request.pictures.within(job.num_computed, job.num_computed + CHUNK_TOKENS)
            picture = self.encoder.gather([picture for _, picture in placed], job.embeddings)
            job.blocked = picture is not None
            if picture:
                missing[job] = picture
                job.steps_passed_over += 1
        if not missing:
            self.encoder.drop()
            return
        job = max(missing, key=lambda job: (self.encoder.has_begun(missing[job]), job.steps_passed_over))
        job.steps_passed_over = 0
        assert job.request.pictures
        try:
            self.encoder.work(job.request.pictures.tower, missing[job])
        except Exception as error:
            self._finish(job, "error", error)

    def _run(self, plan: Plan) -> None:
        plan = sorted(plan, key=lambda entry: entry[0].in_prefill)
        jobs = [job for job, _ in plan]
        # Beside a prefill the step is bound by arithmetic already, and drafts would cost full price.
        all_decode = all(job.is_decoding and job.num_generated and count == job.num_remaining for job, count in plan)
        speculator = self.speculator if all_decode else None
        try:
            drafts = speculator.propose(jobs, self._reserve_drafts) if speculator else {}
            start = time.perf_counter()
            spans = [span_for(job, count, drafts[job].tokens if job in drafts else []) for job, count in plan]
            outputs = self.decoder.forward(spans)
        except Exception as error:
            self._recover(jobs, error)
            return
        if speculator:
            speculator.record_step(spans, time.perf_counter() - start)
        vocabulary = self.speculator.vocabulary if self.speculator else None
        for job, span, output in zip(jobs, spans, outputs):
            num_known = len(job.tokens)
            first = span.state.length
            try:
                reason = self._record(job, span, output)
            except Exception as error:
                self._finish(job, "error", error)
                continue
            if vocabulary:
                vocabulary.observe(job.tokens[first : span.state.length])
            if speculator and job in drafts:
                chosen = job.tokens[num_known : len(job.tokens) - job.num_forced]
                speculator.record_outcome(drafts[job], span.num_drafts, chosen)
            if reason:
                self._finish(job, reason)
            else:
                self.scheduler.record_step(job)

    def _reserve_drafts(self, job: Job, depth: int) -> int:
        """Makes room for up to this many drafts, and returns how many."""
        depth = min(depth, job.request.max_tokens - job.num_generated - 1, self.longest_sequence - len(job.tokens) - 1)
        return depth if depth > 0 and self.scheduler.reserve(job, depth) else 0

    def _record(self, job: Job, span: Span, output: SpanOutput) -> str | None:
        """Passes on what a step gave for one job, and returns the reason if the job is over."""
        if span.state.length < len(job.request.prompt):
            report_prefill(job, span, output.logits)
        reason = None
        num_accepted = 0
        if span.state.length + len(span.tokens) - span.num_drafts == len(job.tokens):  # or else its prefill goes on
            reason = "length"
            if job.request.max_tokens:
                logits = output.logits[:, : self._num_tokens]
                reason, num_accepted = generate(job, span, logits, self.longest_sequence)
        self.decoder.commit(span, output, num_accepted)
        return reason

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """The states of a failed batch are lost. Its jobs start again one at a time, to find the one at fault."""
        if len(jobs) == 1:
            self._finish(jobs[0], "error", error)
            return
        for job in jobs:
            job.suspect = True
            self.scheduler.preempt(job, keep=False)

    def _fail(self, failures: Failures) -> None:
        for job, error in failures:
            self._finish(job, "error", error)

    def _finish(self, job: Job, reason: str, error: Exception | None = None) -> None:
        self.scheduler.remove(job, keep=error is None and self._is_worth_keeping(job))
        if self.speculator and self.cache.enabled and error is None:
            self.speculator.replies.add(job, time.monotonic())
        with suppress(Exception):
            job.request.listener.on_finish(reason, _without_frames(error) if error else None)

    def _is_worth_keeping(self, job: Job) -> bool:
        """Whether a later prompt can use the job's last state. Without recurrent layers any prefix of it will do."""
        if not job.state:
            return False
        return job.request.keep_reply or not job.num_generated or not self.pool.state_bytes


def _without_frames(error: Exception) -> Exception:
    """The error for a listener. A traceback's frames would keep pages alive, so a bug's is kept as text."""
    if isinstance(error, MemoryError):
        error.__traceback__ = None
        return ResourceError("The machine ran out of memory. Close other programs, or lower --cache-memory.")
    if error.__traceback__ and not isinstance(error, Error):
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
    error.__traceback__ = None
    return error
