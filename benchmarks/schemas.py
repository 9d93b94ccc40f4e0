"""Counts how many real schemas are refused, whether replies that are reported as good fit, and whether they are right.

    python benchmarks/schemas.py FOLDER --model tests/data/tiny-qwen35
    python benchmarks/schemas.py --model smollm2:1.7b

FOLDER holds JSON Schemas, one in each `.json` file at any depth. The judge is jsonschema's own validator for the draft
that each schema names, on the schema as it was given.

With no FOLDER, it asks short questions with known answers: with no format, in JSON mode and under a schema. Each prompt
shows the object that it wants, in one of four layouts. A format should make no answer worse. Nothing is timed.
"""

import argparse
import itertools
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import referencing

import qwenlet

PROMPT = "Give Peru as JSON."
CLOSING_BIAS = 8  # makes a model that knows nothing of the schema close its strings, lists and objects in time

QUESTIONS = {
    "Who wrote Hamlet?": {"answer": "William Shakespeare"},
    'Extract from "Ann is 31".': {"name": "Ann", "age": 31},
    'Extract from "The lamp costs 45 euros".': {"item": "lamp", "price": 45},
    'List the cities in "We flew from Oslo to Rome".': {"cities": ["Oslo", "Rome"]},
}
LAYOUTS = {"compact": {"separators": (",", ":")}, "spaced": {}, "indent 2": {"indent": 2}, "indent 4": {"indent": 4}}
FIELDS = {  # the example and the schema for a value of each type
    str: ("...", {"type": "string"}),
    int: (0, {"type": "integer"}),
    list: (["..."], {"type": "array", "items": {"type": "string"}}),
}


def as_tool(schema: dict) -> dict:
    """The options for a forced call of a strict tool."""
    tool = {"name": "record", "parameters": schema, "strict": True}
    return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}


def as_answer(schema: dict) -> dict:
    return {"schema": schema}


def fits(schema: dict, value: object) -> bool:
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry()).is_valid(value)


def count_refusals(model: qwenlet.Model, schemas: dict[str, dict]) -> None:
    for form in (as_answer, as_tool):
        num_refused = 0
        for name, schema in schemas.items():
            try:
                model.stream(PROMPT, **form(schema)).close()  # prepares the request, and never starts it
            except qwenlet.Error as error:
                num_refused += 1
                print(f"  {name}: {error}")
        print(f"{form.__name__}: {num_refused} of {len(schemas)} refused", flush=True)


def count_verdicts(model: qwenlet.Model, schemas: dict[str, dict], num_replies: int) -> None:
    closing = {model.tokenize(mark)[0]: CLOSING_BIAS for mark in '"]}'}
    short = [name for name, schema in schemas.items() if len(json.dumps(schema)) < 4000]  # a tool's is in the prompt
    verdicts = Counter()
    for seed, name in enumerate(random.Random(0).choices(short, k=num_replies)):
        schema = schemas[name]
        form = as_tool if seed % 3 == 0 and schema.get("type") == "object" else as_answer
        try:
            reply = model.chat(PROMPT, think=False, seed=seed, max_tokens=500, logit_bias=closing, **form(schema))
        except qwenlet.Error:
            verdicts[form.__name__, "refused"] += 1
            continue
        if reply.finish_reason == "length":
            verdicts[form.__name__, "unfinished"] += 1
            continue
        value = reply.tool_calls[0].arguments if reply.tool_calls else json.loads(reply.content)
        reported = "invalid" if reply.finish_reason == "invalid" else "good"
        judged = "good" if fits(schema, value) else "invalid"
        verdicts[form.__name__, f"reported {reported}, judged {judged}"] += 1
        if "invalid" in (reported, judged):
            print(f"  {name}: judged {judged}. {reply.schema_error}")
    for (form_name, verdict), count in sorted(verdicts.items()):
        print(f"{form_name}: {count} {verdict}")


def is_right(content: str, expected: dict) -> bool:
    """Whether the first object in a reply is the expected one. Prose or a code fence around it does no harm."""
    try:
        value, _ = json.JSONDecoder().raw_decode(content, max(content.find("{"), 0))
    except ValueError:
        return False
    return value == expected


def answers_rightly(model: qwenlet.Model, form: str, question: str, layout: str) -> bool:
    expected = QUESTIONS[question]
    example = {key: FIELDS[type(value)][0] for key, value in expected.items()}
    properties = {key: FIELDS[type(value)][1] for key, value in expected.items()}
    schemas = {
        "JSON mode": {"type": "object"},
        "schema": {"type": "object", "properties": properties, "required": list(expected)},
    }
    prompt = f"{question} Reply only with JSON like:\n{json.dumps(example, **LAYOUTS[layout])}"
    reply = model.chat(prompt, schema=schemas.get(form), think=False, temperature=0, max_tokens=48)
    right = is_right(reply.content, expected)
    if not right:
        print(f"  {form}, {layout}: {reply.content!r}", flush=True)
    return right


def count_right_answers(model: qwenlet.Model) -> None:
    cases = list(itertools.product(QUESTIONS, LAYOUTS))
    with ThreadPoolExecutor(len(cases)) as pool:
        for form in ("JSON mode", "no format", "schema"):
            verdicts = [pool.submit(answers_rightly, model, form, *case) for case in cases]
            print(f"{form}: {sum(verdict.result() for verdict in verdicts)} of {len(cases)} right", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--model", required=True)
    parser.add_argument("--schemas", type=int, default=700, help="how many to sample")
    parser.add_argument("--replies", type=int, default=450)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with qwenlet.load(arguments.model, threads=arguments.threads) as model:
        if arguments.folder is None:
            count_right_answers(model)
            return
        paths = sorted(arguments.folder.rglob("*.json"))
        sample = random.Random(0).sample(paths, min(arguments.schemas, len(paths)))
        schemas = {path.name: json.loads(path.read_text(encoding="utf-8")) for path in sample}
        count_refusals(model, schemas)
        count_verdicts(model, schemas, arguments.replies)


if __name__ == "__main__":
    main()
