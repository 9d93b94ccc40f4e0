"""How often the right passage is among the first five: by words, by embeddings, and by both, as `search` ranks.

    python benchmarks/retrieval.py SET [SET ...]

A set is a file in SQuAD's JSON format, such as one of XQuAD's; or QUESTIONS.json,DOCUMENTS.json, two translations of
one such file; or a folder that holds the Cranfield collection in TREC's format. Each paragraph becomes a file. A
passage is right if it is from a relevant file and, where the set marks answers, holds the answer.
"""

import argparse
import json
import logging
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.retrieval.index import Index, open_index
from qwenlet.runtime.embedder import LoadedEmbedder

TOP = 5


@dataclass(frozen=True)
class Question:
    text: str
    relevant: set[int]  # among the documents
    answer: str = ""


def read_squad(questions_file: Path, documents_file: Path) -> tuple[list[str], list[Question]]:
    def paragraphs(path: Path) -> list[dict]:
        return [paragraph for article in json.loads(path.read_bytes())["data"] for paragraph in article["paragraphs"]]

    wording = {item["id"]: item["question"] for paragraph in paragraphs(questions_file) for item in paragraph["qas"]}
    documents = []
    questions = []
    for number, paragraph in enumerate(paragraphs(documents_file)):
        documents.append(paragraph["context"])
        questions += [Question(wording[item["id"]], {number}, item["answers"][0]["text"]) for item in paragraph["qas"]]
    return documents, questions


def read_cranfield(folder: Path) -> tuple[list[str], list[Question]]:
    def elements(name: str, tag: str) -> list[str]:
        return re.findall(f"<{tag}>(.*?)</{tag}>", (folder / name).read_text(), re.DOTALL)

    questions = [Question(" ".join(text.split()), set()) for text in elements("cran.qry.xml", "title")]
    for line in (folder / "cranqrel.trec.txt").read_text().splitlines():
        question, _, document, relevance = map(int, line.split())
        if relevance > 0:
            questions[question - 1].relevant.add(document - 1)
    return elements("cran.all.1400.xml", "text"), questions


def read_set(given: str) -> tuple[list[str], list[Question]]:
    paths = [Path(name) for name in given.split(",")]
    return read_cranfield(paths[0]) if paths[0].is_dir() else read_squad(paths[0], paths[-1])


def found(index: Index, question: Question) -> list[bool]:
    """Whether words, embeddings and both each put a right passage at the top."""
    evidence = index.evidence(question.text)
    results = []
    for scores in (evidence.coverage, evidence.similarity, evidence.scores()):
        best = np.argsort(-scores, kind="stable")[:TOP]
        passages = [index.hit(int(evidence.ids[place]), scores[place]) for place in best if scores[place]]
        results.append(any(number_of(p.file) in question.relevant and question.answer in p.text for p in passages))
    return results


def number_of(file: str) -> int:
    return int(Path(file).stem.removeprefix("d"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    embedder = LoadedEmbedder(arguments.embedder, threads=arguments.threads)
    logging.disable(logging.WARNING)
    print("| Set | Documents | Questions | Words | Embeddings | Both |\n| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QWENLET_HOME"] = scratch
        for given in arguments.sets:
            documents, questions = read_set(given)
            folder = Path(scratch, Path(given.split(",")[-1]).name)
            folder.mkdir(exist_ok=True)
            for number, text in enumerate(documents):
                (folder / f"d{number}.txt").write_text(text, encoding="utf-8")
            with open_index(folder, embedder) as index:
                shares = np.mean([found(index, question) for question in questions], axis=0)
            name = " on ".join(Path(path).stem for path in given.split(","))
            cells = [name, f"{len(documents):,}", f"{len(questions):,}", *(f"{share:.1%}" for share in shares)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
