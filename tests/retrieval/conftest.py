import pytest
from embedders import MINILM, downloaded
from indexed_notes import NOTES

from qwenlet.retrieval.index import open_index
from qwenlet.runtime.embedder import LoadedEmbedder


class Counting(LoadedEmbedder):
    """Notes the passages that it embeds."""

    def embed(self, texts, kind=None, **options):
        if kind == "document":
            self.embedded += texts
        return super().embed(texts, kind, **options)


@pytest.fixture(scope="package")
def embedder():
    with Counting(downloaded(MINILM), threads=1) as embedder:
        yield embedder


@pytest.fixture
def folder(tmp_path, empty_home):
    for name, text in NOTES.items():
        path = tmp_path / "notes" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return tmp_path / "notes"


@pytest.fixture
def search(embedder, folder):
    def search(query, path=folder, options=None, count=50, only=()):
        embedder.embedded = []
        with open_index(path, embedder, options) as index:
            return index.search(query, count, only)

    return search
