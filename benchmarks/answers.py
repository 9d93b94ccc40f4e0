"""How often `ask` answers rightly, and how often it declines a question whose paragraph was taken out.

    python benchmarks/answers.py xquad.en.json -m smollm2:1.7b --questions 30

The file is in SQuAD's JSON format. Each article becomes a file, without two of its paragraphs. A question about a
paragraph that stays is answerable, and its answer is right if it holds the marked one, whatever the case, punctuation
and articles. A question about one that was taken out counts only if the rest of its article lacks the marked answer.
"""

import argparse
import json
import logging
import os
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.media.sources import MediaAccess
from qwenlet.retrieval.asking import Answerer, open_reranker
from qwenlet.retrieval.index import open_index
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

TAKEN_OUT = 2  # paragraphs of each article
TOP = 5


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    is_answerable: bool


def write_folder(articles: list[dict], folder: Path) -> list[tuple[Question, Question]]:
    """Writes the files, and returns pairs of an answerable question and another, in a seeded random order."""
    rng = random.Random(0)
    answerable = []
    others = []
    for article in articles:
        paragraphs = article["paragraphs"]
        taken_out = rng.sample(paragraphs, TAKEN_OUT)
        text = "\n\n".join(paragraph["context"] for paragraph in paragraphs if paragraph not in taken_out)
        (folder / f"{article['title']}.txt").write_text(text, encoding="utf-8")
        for paragraph in paragraphs:
            for item in paragraph["qas"]:
                question = Question(item["question"], item["answers"][0]["text"], paragraph not in taken_out)
                if question.is_answerable:
                    answerable.append(question)
                elif question.answer not in text:
                    others.append(question)
    rng.shuffle(answerable)
    rng.shuffle(others)
    return list(zip(answerable, others))


def normalized(text: str) -> str:
    words = re.findall(r"\w+", re.sub(r"\[\d+\]", "", text).casefold())
    return f" {' '.join(word for word in words if word not in ('a', 'an', 'the'))} "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--first-article", type=int, default=24, help="of 24; those before 24 were used for tuning")
    parser.add_argument("--questions", type=int, default=30, help="of each kind")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    articles = json.loads(arguments.file.read_bytes())["data"][arguments.first_article :][:24]
    settings = Settings.of({"model": arguments.model, "threads": arguments.threads})
    rows = []
    with (
        LoadedModel(settings, MediaAccess()) as model,
        LoadedEmbedder(threads=arguments.threads) as embedder,
        open_reranker(None, settings) as reranker,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ["QWENLET_HOME"] = scratch
        folder = Path(scratch, "articles")
        folder.mkdir()
        pairs = write_folder(articles, folder)[: arguments.questions]
        answerer = Answerer(model, reranker, Options(think=False))
        with open_index(folder, embedder) as index:
            for question in (question for pair in pairs for question in pair):
                result = answerer.answer(question.text, index.search(question.text, TOP))
                is_right = result.answered and normalized(question.answer) in normalized(result.answer)
                outcome = "right" if is_right else "wrong" if result.answered else "declined"
                found = [quote.text in Path(quote.file).read_text(encoding="utf-8") for quote in result.quotes]
                rows.append({**vars(question), "outcome": outcome, "reply": result.reply.content, "found": found})
                print(json.dumps(rows[-1], ensure_ascii=False), flush=True)
    for is_answerable, name in ((True, "Answerable"), (False, "Taken out")):
        outcomes = [row["outcome"] for row in rows if row["is_answerable"] == is_answerable]
        print(f"{name}: " + ", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("right", "wrong", "declined")))
    found = [is_found for row in rows for is_found in row["found"]]
    print(f"Quotes in their files: {sum(found)} of {len(found)}")


if __name__ == "__main__":
    main()
