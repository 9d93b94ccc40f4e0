"""Answers rest on quotes. The model's words are scripted, and the engine, the index and the reranker are real."""

import random

import pytest
from embedders import MINILM, RERANKER, downloaded
from helpers import TINY_GGUF
from scripted import scripted_replies

import qwenlet
from qwenlet.api import sampled_for_documents
from qwenlet.core.errors import DownloadError, RequestError
from qwenlet.hub.presets import Preset
from qwenlet.retrieval import asking
from qwenlet.retrieval.asking import NO_ANSWER, Answerer, AskedQuestion, open_reranker
from qwenlet.retrieval.index import Hit
from qwenlet.retrieval.support import in_context, numbers_not_in, quotes_in_copy, quotes_with_its_words, sentences_of
from qwenlet.runtime.presets import create_preset
from qwenlet.runtime.settings import Settings

RENT = "The rent is 1,900 pounds a month."
PETS = "Pets are not allowed in the flat."
DEPOSIT = "The deposit is 250 pounds."


def hit(text, name="a.txt", headings=(), page=None):
    return Hit(text, headings, page, file=f"docs/{name}", name=name, score=1)


BIRDS = hit("Red kites nest in tall oaks.", "birds.txt")
LEASE = hit(f"Mr. J. Smith lets the flat. {RENT} {PETS} {DEPOSIT}", "lease.pdf", page=3)


@pytest.fixture(scope="module")
def model():
    with qwenlet.load(TINY_GGUF, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def reranker():
    with open_reranker(str(downloaded(RERANKER)), Settings(threads=1)) as reranker:
        yield reranker


@pytest.fixture
def script():
    with scripted_replies() as script:
        yield script


@pytest.fixture
def ask(model, reranker, script, monkeypatch):
    def ask(question, *replies, verdict=0.5, **more):
        script.play(*replies)
        monkeypatch.setattr(asking, "classify", lambda *_, **__: {"Yes": verdict})
        answerer = Answerer(model._loaded, reranker, asking.Options(think=False, max_tokens=60))
        return answerer.answer(question, [BIRDS, LEASE], **more)

    return ask


def test_an_answer_gets_its_quotes_and_true_citations(ask, script):
    events = []
    result = ask("How much is the rent?", "It is 1900 pounds a month [7].", RENT, verdict=1, watch=events.extend)
    assert result.answer == "It is 1900 pounds a month. [2]"
    assert result.as_json()["quotes"] == [{"text": RENT, "file": "docs/lease.pdf", "page": 3}]
    assert result.sources == [BIRDS, LEASE]
    assert "kites" not in script.prompts[0]
    assert {event.kind for event in events} <= {"progress", "done"}


def test_an_answer_of_two_facts_has_two_quotes(ask):
    result = ask("How much are the rent and the deposit?", "The rent is 1,900 pounds and the deposit 250.")
    assert {quote.text for quote in result.quotes} == {RENT, DEPOSIT}


@pytest.mark.parametrize(
    ("question", "replies", "verdict"),
    [
        ("How much is the rent?", ["The rent is 1,800 pounds a month.", RENT], 1),
        ("How much is the rent?", ["The rent is 900 pounds a month.", RENT], 1),
        ("Who repairs the boiler?", ["The caretaker.", "The caretaker repairs the boiler."], 1),
        ("Who repairs the boiler?", ["The caretaker.", RENT], 0.5),
        ("Where do penguins breed?", ["In tall oaks."], 0.5),
        ("Are pets allowed?", ["Yes, pets are allowed."], 0.5),
        ("Are pets allowed?", ["Certainly.", "Pets are allowed in the flat."], 1),
        ("Who lets the flat?", ["It lets the flat."], 1),
        ("What is allowed in the flat?", ["What is allowed in the flat."], 1),
        ("How much is the deposit?", ["The deposit is not 250 pounds."], 0.5),
        ("How much is the rent?", ["The documents do not say how much the rent is."], 1),
    ],
)
def test_an_answer_that_no_quote_bears_out_is_withheld(ask, question, replies, verdict):
    result = ask(question, *replies, verdict=verdict)
    assert (result.answer, result.answered, result.quotes) == (NO_ANSWER, False, [])
    assert result.reply.content == replies[0]


def test_an_answer_in_other_words_needs_the_models_quote_and_verdict(ask):
    result = ask("Sind Haustiere erlaubt?", "Nein.", 'It says "pets are not allowed".', verdict=0.99)
    assert (result.answer, [quote.text for quote in result.quotes]) == ("Nein. [2]", [PETS])


@pytest.mark.parametrize(
    ("question", "reply", "quote"),
    [
        ("Does the lease allow pets in the flat?", "No, it does not.", PETS),
        ("Is the rent paid monthly?", "Yes.", RENT),
        ("Which is 250 pounds, the rent or the deposit?", "The deposit is 250 pounds.", DEPOSIT),
    ],
)
def test_yes_or_no_rests_on_the_words_of_the_question(ask, question, reply, quote):
    assert [found.text for found in ask(question, reply).quotes] == [quote]


def test_a_follow_up_leans_on_the_question_before(ask):
    earlier = [AskedQuestion("Where do red kites nest?", "In trees. [1]")]
    assert ask("Which ones?", "Tall oaks.", earlier=earlier).answered


def test_no_passages_give_no_answer(model):
    assert Answerer(model._loaded, None).answer("Why?", []).answer == NO_ANSWER


def test_ask_from_python_with_a_preset(folder, script):
    create_preset(Preset(name="clerk", model=str(TINY_GGUF), system="Be curt.", options={"think": False}))
    helpers = {"embedder": downloaded(MINILM), "reranker": downloaded(RERANKER)}
    with qwenlet.load("clerk", threads=1) as model:
        script.play("900 pounds.")
        result = model.ask(folder, "How much does the tenant pay?", only="*.txt", **helpers)
        assert (result.answer, result.quotes[0].file) == ("900 pounds. [1]", str(folder / "lease.txt"))
        assert "Be curt." in script.prompts[0]
        assert asking.INSTRUCTIONS in script.prompts[0]
        script.play("Tall oaks.")
        assert not model.ask(folder, "Who audits the bank?", **helpers).answered
        with pytest.raises(RequestError, match="query is empty"):
            model.ask(folder, " ", **helpers)


def test_documents_are_sampled_for_copying_unless_a_value_is_given(model, empty_home):
    attached = [{"role": "user", "content": [{"type": "file", "file": "a.pdf"}, "Total?"]}]

    def sampling(model, messages=attached, think=False, **given):
        options = sampled_for_documents(model, messages, {"think": think, **given})
        return options.get("temperature"), options.get("presence_penalty")

    assert sampling(model) == (0, 0)
    assert sampling(model, think=True) == (0.6, 0)
    assert sampling(model, presence_penalty=1.0) == (0, 1)
    assert sampling(model, [{"role": "user", "content": ["Hi"]}]) == (None, None)
    create_preset(Preset(name="warm", model=str(TINY_GGUF), options={"temperature": 0.8}))
    with qwenlet.load("warm", threads=1) as warm:
        assert sampling(warm) == (0.8, 0)
        assert sampling(warm, temperature=0.2) == (0.2, 0)


def test_only_the_default_reranker_may_be_missing(monkeypatch, caplog):
    with pytest.raises(RequestError, match="no reranker"), open_reranker(str(downloaded(MINILM)), Settings(threads=1)):
        pass

    def offline(*_, **__):
        raise DownloadError("offline")

    monkeypatch.setattr(asking, "LoadedEmbedder", offline)
    with open_reranker(None, Settings()) as reranker:
        assert reranker is None
    assert "qwenlet pull cross-encoder/" in caplog.text
    with pytest.raises(DownloadError), open_reranker("some/reranker", Settings()):
        pass


@pytest.mark.parametrize(
    ("name", "text", "row"),
    [
        (
            "a.xlsx",
            "| Article | Price |\n| --- | --- |\n| Oak post | 17 |\n| Alder panel | 17 |",
            "| Alder panel | 17 |",
        ),
        ("a.csv", 'Article;Price\nOak post;17\n"Alder panel";17', '"Alder panel";17'),
    ],
)
def test_a_row_is_quoted_and_read_with_its_column_names(name, text, row):
    [quote] = quotes_with_its_words("17", "What does an Alder panel cost?", [hit(text, name, ("Stock",))])
    assert quote.text == row
    assert in_context(quote) == "Stock\nArticle: Alder panel, Price: 17"


def test_an_answer_may_begin_like_a_word_of_its_question():
    passage = hit("Bees fly. Immunology is not new.")
    [quote] = quotes_with_its_words("Immunology", "What field studies the immune system?", [passage])
    assert quote.text == "Immunology is not new."


def test_sentences():
    expected = ["Dr. J. Li pays 1.5 e.g. now\nor later.", "租金是九百。", "Terms", "- one", "- two"]
    text = "Dr. J. Li pays 1.5 e.g. now\nor later. 租金是九百。Terms\n- one\n- two"
    assert [quote.text for quote in sentences_of(hit(text))] == expected


def test_numbers_match_however_they_are_grouped():
    text = "1,200.00 and 3,5 on 01.03.2025"
    assert numbers_not_in(text, ["1200", "1.200", "3.5", "3", "2025", "200", "35", "12"]) == ["200", "35", "12"]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("Seventy percent, or seventeen of them", ["17", "70"]),
        ("within twenty-one days, or forty\nfive", ["21", "45"]),
        ("two hundred and fifty pounds", ["250"]),
        ("fifteen hundred, or one thousand two hundred and six", ["1206", "1500"]),
        ("between two and five years", ["2", "5"]),
        ("a tenant who is often alone", []),
    ],
)
def test_numbers_in_english_words_match_their_digits_and_no_others(text, numbers):
    candidates = list(map(str, range(2000)))
    unknown = set(numbers_not_in(text, candidates))
    assert [number for number in candidates if number not in unknown] == numbers


def test_each_sentence_that_an_answer_has_a_number_from_is_quoted():
    first = "The tenant gives thirty days of notice in writing to the landlord's registered office."
    second = "Built in the 1980s."
    passage = hit(f"{first} {PETS} {second}")
    assert [quote.text for quote in quotes_with_its_words("30 days", "How much notice?", [passage])] == [first]
    assert [quote.text for quote in quotes_with_its_words(f"{first} 1980s.", "What?", [passage])] == [first, second]


def test_any_text_gives_quotes_that_are_in_it():
    rng = random.Random(0)
    parts = ["Rent", "is", "9", ". ", "\n", "\r", "|", "---", '"', ",", " ", "。", "\0", "é"]
    for _ in range(500):
        text, written = ("".join(rng.choices(parts, k=count)) for count in (30, 5))
        passage = hit(text, rng.choice(["a.txt", "a.csv"]))
        for quote in [*quotes_with_its_words(written, "is", [passage]), *quotes_in_copy(written, [passage])]:
            assert 0 <= quote.start < quote.end <= len(text)
            assert quote.text == quote.text.strip()
