"""What `Model.extract` does: the job, on a model that is loaded already."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.extract.job import ExtractJob
from qwenlet.extract.results import Extraction, without_omitted
from qwenlet.jobs.batch.job import open_job
from qwenlet.jobs.batch.plan import BatchPlan
from qwenlet.jobs.in_memory import Results
from qwenlet.runtime.loaded import LoadedModel


def extract(model: LoadedModel, plan: BatchPlan, keeps_output: bool, source: Any) -> Extraction | Results[Extraction]:
    """Returns an extraction for each row, or by itself for one document. Unless it `keeps_output`, no file stays."""
    with tempfile.TemporaryDirectory() as folder:
        if not keeps_output:
            plan = replace(plan, output=Path(folder, "extracted.jsonl"))
        with open_job(plan, ExtractJob, model=model) as job:
            job.run()
            keys = set(job.input_keys())
            results = [job.output.extraction(*pair) for pair in job.output.current() if pair[0].key in keys]
    records = [_record(result) for result in results]
    for result in results:
        with suppress(ValueError):  # it stays a dict, and its problems say why
            if job.form.schema.adapter:
                result.value = job.form.schema.parse(json.dumps(without_omitted(result.value, job.form.fields)))
    is_one = isinstance(source, str | os.PathLike) and not Path(source).expanduser().is_dir()
    if not (is_one and len(results) == 1 and results[0].file):
        return Results(results, records)
    if not results[0].evidence:
        raise RequestError(" ".join(results[0].problems))
    return results[0]


def _record(result: Extraction) -> dict[str, Any]:
    review = {"needs_review": result.needs_review, "problems": result.problems, "checked": result.checked}
    return {"file": result.file, **result.value, **review}
