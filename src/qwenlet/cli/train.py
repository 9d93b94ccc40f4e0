"""`qwenlet finetune` and `qwenlet distill`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qwenlet.cli.inputs import text_or_file
from qwenlet.cli.options import AsJson, ModelName, Source, System, Threads, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import require_extra
from qwenlet.core.report import notice

if TYPE_CHECKING:
    from qwenlet.train.session import Session

Output = Annotated[Path, Option("--output", "-o", help="The folder for the adapter or the model.")]


def _training_flags(
    model: ModelName = "4b",
    full: Annotated[bool, Option("--full", help="Train all the text weights, and write a whole model.")] = False,
    rank: Annotated[int, Option(min=1, max=1024, help="LoRA's rank.")] = 16,
    adapter: Annotated[Path | None, Option(help="An adapter to go on from.")] = None,
    mtp: Annotated[str, Option(help="Train the MTP head `with` the model, `only` it, or leave it `off`.")] = "with",
    epochs: Annotated[float, Option(min=0.0001, max=1e5, help="Passes over the data.")] = 3,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", min=1e-9, max=1, help="Default: by the model's size.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples in a step, over all processes.")] = 8,
    micro_tokens: Annotated[int, Option(min=1, help="Tokens run at once. It changes only memory and speed.")] = 2048,
    max_length: Annotated[int, Option(min=2, help="The most tokens in an example.")] = 4096,
    held_out: Annotated[str | None, Option(help="A share of the rows, or a file. Default: 5% from 20 rows up.")] = None,
    system: System = None,
    image_tokens: Annotated[int | None, Option(help="The most tokens for an image. Default: 1024.")] = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Report them, and train on the rest.")] = False,
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints. Default: by the clock.")] = None,
    seed: int = 0,
    restart: Annotated[bool, Option("--restart", help="Discard what is in the output folder.")] = False,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    threads: Threads = None,
    source: Source = None,
) -> None: ...


def _train(job: "Callable[[Session], Any]", data: Path, output: Path, flags: dict[str, Any], as_json: bool) -> None:
    require_extra("train", "Training", "torch", "transformers", "peft", "accelerate", "matplotlib")
    from qwenlet.train.session import Session

    flags["system"] = text_or_file(flags.get("system"))
    session = Session(data, output, **flags)
    try:
        record = job(session)
    except KeyboardInterrupt:
        notice("Stopped. The same command goes on from the last checkpoint.")
        sys.exit(130)
    if not session.is_first:
        return
    if as_json:
        return print(json.dumps(record))
    shares = {"token_accuracy": "Tokens right", "reply_accuracy": "Replies right", "mtp_acceptance": "MTP acceptance"}
    shares = {key: title for key, title in shares.items() if key in record["checks"][0]}
    rows = [["Held out" if record["held_out"] else "Trained on", f"Loss ({record['loss_kind']})", *shares.values()]]
    for check in record["checks"]:
        if check["label"]:
            rows.append([check["label"], f"{check['loss']:.4f}", *(f"{check[key]:.1%}" for key in shares)])
    print_table(rows)
    whole = session.full or (session.mtp == "only" and not session.adapter)
    notice("Wrote %s. Try it: qwenlet run -m %s", output, output if whole else f"{session.model} --adapter {output}")


@with_flags(flags=[_training_flags])
def finetune(
    flags: dict[str, Any],
    data: Annotated[Path, Argument(help="OpenAI messages, ShareGPT, or a table of prompts and answers.")],
    output: Output,
    as_json: AsJson = False,
) -> None:
    """Train an adapter or a whole model on your examples. Run it again to go on after an interruption."""
    from qwenlet.train.finetune import finetune

    _train(finetune, data, output, flags, as_json)


@with_flags(flags=[_training_flags])
def distill(
    flags: dict[str, Any],
    data: Annotated[Path, Argument(help="Prompts, in any shape that finetune reads. Answers are ignored.")],
    output: Output,
    teacher: Annotated[str, Option(help="A model, as in 9b,quant=q8_0, or https://host/v1,model=NAME.")],
    answers_only: Annotated[bool, Option("--answers-only", help="Use the teacher's text, and no logits.")] = False,
    on_policy_epochs: Annotated[float, Option(min=0, help="Passes in which the student samples.")] = 1,
    think: Annotated[bool, Option(help="Teach the reasoning too.")] = False,
    max_tokens: Annotated[int | None, Option(min=1, help="In a teacher's answer. Default: half --max-length.")] = None,
    as_json: AsJson = False,
) -> None:
    """Teach the model given by -m what a stronger one does on your prompts."""
    from qwenlet.train.distill import Distillation

    settings = teacher, answers_only, on_policy_epochs, think, max_tokens
    _train(lambda session: Distillation(session, *settings).run(), data, output, flags, as_json)
