"""`qwenlet finetune` and `qwenlet distill`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.jobs import DryRun, print_previews, resumable
from qwenlet.cli.options import AsJson, Source, Threads, media_flags, with_flags
from qwenlet.cli.output import print_table
from qwenlet.cli.rows import Prompt, SkipBadRows, format_of, row_flags, source_of, spelling_flags
from qwenlet.core.errors import require_extra
from qwenlet.core.json import Json
from qwenlet.core.report import notice

if TYPE_CHECKING:
    from qwenlet.train.run import TrainingRun

SHARES = {"token_accuracy": "Tokens right", "reply_accuracy": "Replies right", "mtp_acceptance": "MTP acceptance"}

Output = Annotated[Path | None, Option("--output", "-o", help="The folder for the adapter or the model.")]


def _schema_flag(
    schema: Annotated[
        str | None, Option(help="What every answer fits, as for batch: a JSON Schema, its file, or fields.")
    ] = None,
) -> None:
    """From a row to a prompt"""


def _model_flags(
    model: Annotated[
        str | None,
        Option("--model", "-m", help="0.8b, 2b, 4b, 9b, a Hub repo or a folder. Default: the adapter's base, or 4b."),
    ] = None,
    adapter: Annotated[Path | None, Option(help="An adapter to go on from.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    threads: Threads = None,
    source: Source = None,
) -> None:
    """Model"""


def _training_flags(
    full: Annotated[bool, Option("--full", help="Train all the text weights, and write a whole model.")] = False,
    rank: Annotated[int, Option(min=1, max=1024, help="LoRA's rank.")] = 16,
    mtp: Annotated[str, Option(help="Train the MTP head `with` the model, `only` it, or leave it `off`.")] = "with",
    epochs: Annotated[float, Option(min=0.0001, max=1e5, help="Passes over the data.")] = 3,
    learning_rate: Annotated[
        float | None, Option(min=1e-9, max=1, help="The highest rate. Default: by the model's size.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step, over all processes.")] = 8,
    micro_tokens: Annotated[int, Option(min=1, help="Tokens run at once. It changes only memory and speed.")] = 2048,
    max_length: Annotated[int, Option(min=2, help="The most tokens in an example.")] = 4096,
    held_out: Annotated[
        str | None, Option(help="Rows to check on and not learn: a share or a file. Default: 5% from 20 rows up.")
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints. Default: by the clock.")] = None,
    seed: Annotated[int, Option(help="Decides the first weights and the order of the examples.")] = 0,
    restart: Annotated[bool, Option("--restart", help="Start again, and replace the earlier output.")] = False,
) -> None:
    """Training"""


@with_flags(
    rows=[row_flags, spelling_flags], options=[_schema_flag, media_flags], flags=[_model_flags, _training_flags]
)
def finetune(
    rows: dict[str, Any],
    options: dict[str, Any],
    flags: dict[str, Any],
    data: Annotated[list[Path], Argument(help="Tables of prompts and answers, chats, or corrected outputs of batch.")],
    output: Output = None,
    prompt: Prompt = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Train an adapter or a whole model on your examples. Run it again to go on after an interruption."""
    from qwenlet.train.finetune import finetune, preview_finetune

    run = _training_run(data, output, prompt, rows, options, flags, dry_run)
    if dry_run:
        return print_previews([preview_finetune(run)], as_json)
    _train(run, lambda: finetune(run), as_json)


@with_flags(rows=[row_flags], options=[_schema_flag, media_flags], flags=[_model_flags, _training_flags])
def distill(
    rows: dict[str, Any],
    options: dict[str, Any],
    flags: dict[str, Any],
    data: Annotated[list[Path], Argument(help="Prompts, in any shape that batch reads. Answers are ignored.")],
    teacher: Annotated[str, Option(help="A model, as in 9b,quant=q8_0, or https://host/v1,model=NAME.")],
    output: Output = None,
    prompt: Prompt = None,
    answers_only: Annotated[bool, Option("--answers-only", help="Use the teacher's text, and no logits.")] = False,
    on_policy_epochs: Annotated[float, Option(min=0, help="Passes in which the student samples.")] = 1,
    think: Annotated[bool, Option(help="Teach the reasoning too.")] = False,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in a teacher's answer. Default: half --max-length.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Teach the model given by -m what a stronger one does on your prompts."""
    from qwenlet.train.distill import Distillation

    run = _training_run(data, output, prompt, rows, options, flags, dry_run)
    distillation = Distillation(run, teacher, answers_only, on_policy_epochs, think, max_tokens)
    if dry_run:
        return print_previews([distillation.preview()], as_json)
    _train(run, distillation.run, as_json)


def _training_run(
    data: list[Path],
    output: Path | None,
    prompt: str | None,
    rows: dict[str, Any],
    options: dict[str, Any],
    flags: dict[str, Any],
    dry_run: bool,
) -> "TrainingRun":
    from qwenlet.train.recipe import TrainingRecipe
    from qwenlet.train.run import TrainingRun

    if not dry_run:
        if not output:
            raise typer.BadParameter("name the folder to write, as in -o adapter", param_hint="--output")
        require_extra("train", "Training", "torch", "transformers", "peft", "accelerate", "matplotlib")
    source = source_of(data, rows, options)
    return TrainingRun(source, format_of(prompt, rows, options), output or Path(".dry-run"), TrainingRecipe.of(flags))


def _train(run: "TrainingRun", job: Callable[[], Json], as_json: bool) -> None:
    command = "The same command, without --restart," if run.recipe.restart else "The same command"
    with resumable(f"{command} goes on from the last checkpoint."):
        record = job()
    if not run.is_first:
        return
    if as_json:
        return print(json.dumps(record))
    shares = [key for key in SHARES if key in record["checks"][0]]
    checked = "Held out" if record["held_out"] else "Trained on"
    table = [[checked, f"Loss ({record['loss_kind']})", *(SHARES[key] for key in shares)]]
    for check in record["checks"]:
        if check["label"]:
            table.append([check["label"], f"{check['loss']:.4f}", *(f"{check[key]:.1%}" for key in shares)])
    print_table(table)
    trained = run.output if run.recipe.writes_whole_model else f"{run.model} --adapter {run.output}"
    notice("Wrote %s. Try it: qwenlet run -m %s", run.output, trained)
