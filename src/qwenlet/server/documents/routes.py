"""The web chat's routes for documents: the folder's status, questions, and the pages that answers cite."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated, Literal

from qwenlet.chat.reply import Event
from qwenlet.core import report
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import Cancelled, raise_if_cancelled
from qwenlet.media.sources import Attachment
from qwenlet.protocols.bodies import Body, Many, at_most
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.limits import MAX_MESSAGES
from qwenlet.protocols.wire import server_sent
from qwenlet.retrieval.asking import REMEMBERED_TURNS, Answerer, AskedQuestion
from qwenlet.retrieval.index import Hit, checked_query
from qwenlet.retrieval.sources import Source
from qwenlet.runtime.settings import Settings
from qwenlet.server.call import HttpCall
from qwenlet.server.documents.attached import MOST_INDEXES, AttachedFiles, find_in_files
from qwenlet.server.documents.citations import CitedWords, citation_of, locate
from qwenlet.server.documents.folder import ServedFolder
from qwenlet.server.documents.models import SearchModels
from qwenlet.server.generating import KEEP_ALIVE_SECONDS
from qwenlet.server.host import ModelHost, hiding_paths
from qwenlet.server.log import PrivateHttpError
from qwenlet.server.review.page_views import ViewedDocument
from qwenlet.server.web_chat.uploads import UploadedFile, UploadStore, WebChatMessage

NUM_PASSAGES = 5

Emit = Callable[[Json], object]

_listener = ContextVar[Emit | None]("notice_listener", default=None)


class QuestionBody(Body):
    search: Literal["folder", "files"]
    messages: Annotated[Many[WebChatMessage], at_most(MAX_MESSAGES)]
    enable_thinking: bool | None = None
    max_tokens: int | None = None


class DocumentBody(Body):
    """Names a file of the folder, or with a digest an attached one."""

    name: str
    digest: str | None = None
    part: int = 0
    index: int = 0
    cited: CitedWords | None = None


class DocumentRoutes:
    """Answers from the served folder, if there is one, and from attached files."""

    def __init__(self, host: ModelHost, settings: Settings, source: Source | None = None) -> None:
        self.uploads = UploadStore()
        self._host = host
        self._owned = ExitStack()
        self._models = SearchModels(host.library, settings)
        self._owned.callback(self._models.close)
        self._attached = AttachedFiles(self._models)
        self._folder = ServedFolder(source, self._models) if source else None
        logging.getLogger("qwenlet").addFilter(_is_for_the_log)

    @property
    def has_folder(self) -> bool:
        return self._folder is not None

    def start(self) -> None:
        """Begins to index the folder."""
        if self._folder:
            self._folder.start()
            self._owned.callback(self._folder.close)

    def close(self) -> None:
        self._owned.close()

    def status(self) -> Json:
        return {"folder": self._folder.status() if self._folder else None}

    def outline(self, body: Json) -> Json:
        """A document's pages, and where the quote that is `cited` stands among them."""
        request = DocumentBody.read(body)
        with self._document(request) as document:
            pages = ViewedDocument([document]).outline()
            has_page = request.cited and any(page["number"] == request.cited.page for page in pages)
            return {"pages": pages, "citation": locate(document, request.cited) if request.cited and has_page else None}

    def page(self, body: Json) -> Json:
        request = DocumentBody.read(body)
        with self._document(request) as document:
            return ViewedDocument([document]).page(request.part, request.index)

    async def ask(self, call: HttpCall) -> None:
        """Streams an answer in the chunks of a chat completion, with a `stage` while it waits and `citations` last."""
        async with call.body() as body:
            request = QuestionBody.read(body)
        loop = asyncio.get_running_loop()
        chunks = asyncio.Queue[Json | None]()

        def emit(chunk: Json) -> None:
            loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        work = asyncio.create_task(call.in_thread(self._answer, call, body, request, emit))
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while True:
                try:
                    chunk = await asyncio.wait_for(chunks.get(), KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    chunk = {}
                if chunk is None:
                    break
                if not call.streaming:
                    await call.start_stream("text/event-stream")
                await call.write([server_sent(chunk)])
            await work
        except (Exception, Cancelled) as error:
            if not call.streaming:
                raise
            call.cancel()
            await call.write([server_sent(call.failure(error)[1])])
        await call.end_stream()

    def _answer(self, call: HttpCall, body: Json, request: QuestionBody, emit: Emit) -> None:
        system, earlier, question = _conversation(request.messages)
        find = self._in_folder if request.search == "folder" else self._in_files(request.messages)
        served = self._host.served(call, body)
        options = served.options(think=request.enable_thinking, max_tokens=request.max_tokens)
        if ceiling := self._host.defaults.max_tokens:
            options = replace(options, max_tokens=min(options.max_tokens or ceiling, ceiling))

        def say(delta: Json, finish_reason: str | None = None, **more: object) -> None:
            emit({"model": served.name, "choices": [{"delta": delta, "finish_reason": finish_reason}], **more})

        def watch(events: Iterable[Event]) -> None:
            for event in events:
                raise_if_cancelled()
                if event.kind == "reasoning":
                    say({"reasoning_content": event.text})
                elif event.kind == "progress" and event.usage:
                    emit({"prompt_progress": {"total": event.usage.prompt_tokens, "processed": event.num_read}})

        with hiding_paths([]):
            sources = find(question, earlier, emit)
            emit({"stage": "Writing an answer, and checking it against the passages…"})
            with _notices_to(emit):
                answer = Answerer(served.model, self._models.reranker(), options, system).answer(
                    question, sources, earlier, watch
                )
        call.log.replies.append(answer.reply)
        citations = []
        for quote in answer.quotes:
            digest = quote.file if request.search == "files" else None
            citations.append(citation_of(quote, answer.sources.index(quote.source) + 1) | {"digest": digest})
        is_cut = answer.answered and answer.reply.finish_reason == "length"
        if answer.reply.finish_reason == "length" and not is_cut:
            emit({"notice": "The model reached the token limit before it had an answer."})
        say({"content": answer.answer}, "length" if is_cut else "stop", citations=citations)

    def _in_folder(self, question: str, earlier: list[AskedQuestion], emit: Emit) -> list[Hit]:
        folder = self._served_folder()
        emit({"stage": "Searching the documents, once they are indexed…"})
        return folder.find(question, earlier, NUM_PASSAGES)

    def _in_files(self, messages: Iterable[WebChatMessage]) -> Callable[[str, list[AskedQuestion], Emit], list[Hit]]:
        """Returns what searches the messages' documents. One that the server has forgotten is refused at once."""
        files = list({(file.digest, file.name): file for message in messages for file in message.files}.values())
        documents = [(file, self.uploads.data(file)) for file in files if file.kind == "file"]
        if not 0 < len(documents) <= MOST_INDEXES:
            raise RequestError(f"From 1 to {MOST_INDEXES} attached documents can be searched, not {len(documents)}.")

        def find(question: str, earlier: list[AskedQuestion], emit: Emit) -> list[Hit]:
            names = report.listed([file.name for file, _ in documents])
            emit({"notice": f"Too long for the model's context, so searched for each question: {names}."})
            if pictures := [file.name for file in files if file.kind != "file"]:
                emit({"notice": f"Only text is searched, so the model is not given {report.listed(pictures)}."})
            emit({"stage": f"Indexing and searching {names}…"})
            indexes = []
            for file, data in documents:
                with _notices_to(lambda _: None), _unlogged_errors():
                    index = self._attached.index(file, data)
                indexes.append((file, index))
                for line in index.notices:
                    emit({"notice": line.partition(" Add --ocr")[0]})
            return find_in_files(indexes, question, earlier, NUM_PASSAGES)

        return find

    def _served_folder(self) -> ServedFolder:
        if not self._folder:
            raise HttpError(404, "This server has no folder of documents. Start it with --documents PATH.")
        return self._folder

    @contextmanager
    def _document(self, request: DocumentBody) -> Iterator[Attachment]:
        if request.digest:
            data = self.uploads.data(UploadedFile(digest=request.digest, name=request.name))
            with _unlogged_errors():
                yield Attachment("file", data, name=request.name)
        else:
            folder = self._served_folder()
            with _unlogged_errors(folder.without_paths):
                yield folder.attachment(request.name)


def _conversation(messages: Iterable[WebChatMessage]) -> tuple[str | None, list[AskedQuestion], str]:
    """Returns the system message, the last few turns, and the question."""
    system = None
    turns = []
    question = ""
    for message in messages:
        if message.role == "system":
            system = message.content
        elif message.role == "assistant":
            turns.append(AskedQuestion(question, message.content))
            question = ""
        else:
            question = message.content
    if not question.strip():
        raise RequestError("Documents that are searched need a question. Edit the message, and ask one.")
    return system, turns[-REMEMBERED_TURNS:], checked_query(question)


@contextmanager
def _unlogged_errors(reworded: Callable[[str], str] = str) -> Iterator[None]:
    """A reader's refusal names the file, so only the client gets it."""
    try:
        yield
    except HttpError:
        raise
    except RequestError as error:
        raise PrivateHttpError(400, reworded(str(error)), cause="A document could not be read.") from error


@contextmanager
def _notices_to(emit: Emit) -> Iterator[None]:
    """This thread's notices are about a user's question or file, so they go to that user and stay out of the log."""
    token = _listener.set(emit)
    try:
        yield
    finally:
        _listener.reset(token)


def _is_for_the_log(record: logging.LogRecord) -> bool:
    if emit := _listener.get():
        emit({"notice": record.getMessage()})
    return emit is None
