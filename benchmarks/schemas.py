"""Counts how many real schemas are refused, and whether sampled replies that are reported as good really fit.

    python benchmarks/schemas.py FOLDER --model tests/data/tiny-qwen35

FOLDER holds JSON Schemas, one in each `.json` file at any depth. The judge is jsonschema's own validator for the draft
that each schema names, on the schema as it was given. Nothing is timed.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

import jsonschema
import referencing

import qwenlet

PROMPT = "Give Peru as JSON."
CLOSING_BIAS = 8  # makes a model that knows nothing of the schema close its strings, lists and objects in time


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--schemas", type=int, default=700, help="how many to sample")
    parser.add_argument("--replies", type=int, default=450)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.json"))
    sample = random.Random(0).sample(paths, min(arguments.schemas, len(paths)))
    schemas = {path.name: json.loads(path.read_text(encoding="utf-8")) for path in sample}
    with qwenlet.load(arguments.model, threads=arguments.threads) as model:
        count_refusals(model, schemas)
        count_verdicts(model, schemas, arguments.replies)


if __name__ == "__main__":
    main()
