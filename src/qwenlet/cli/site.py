"""`qwenlet site`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from qwenlet.cli.options import MODEL_HELP, AdapterFolder, AsJson, KvCache, Mmproj, Quant, Source, Threads
from qwenlet.cli.output import print_table
from qwenlet.core.report import human_bytes, printable

DEFAULT_MODEL = "0.8b"  # visitors download it, often to a phone


def site(
    output: Annotated[Path, Option("--output", "-o", help="The folder to write, or to bring up to date.")],
    model: Annotated[
        str | None, Option("--model", "-m", help=f"{MODEL_HELP} Default: 0.8b, or the adapter's base.")
    ] = None,
    adapter: AdapterFolder = None,
    quant: Quant = None,
    context: Annotated[int | None, Option(help="The most tokens in a conversation. Default: 8192.")] = None,
    kv_cache: KvCache = None,
    vision: Annotated[bool, Option(help="Include the vision tower, if the model has one.")] = True,
    mmproj: Mmproj = None,
    threads: Threads = None,
    source: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write static files that run a model in a browser."""
    from qwenlet.runtime.settings import Settings
    from qwenlet.site.folder import write_site

    given = {
        "model": model or (None if adapter else DEFAULT_MODEL),
        "adapter": adapter,
        "quant": quant,
        "context": context,
        "kv_cache": kv_cache,
        "mmproj": mmproj,
        "threads": threads,
        "source": source,
    }
    written = write_site(Settings.of(given), output, vision)
    if as_json:
        print(json.dumps(asdict(written), default=str))
        return
    reads = "text and pictures" if written.vision else "text"
    print_table(
        [
            ("Site", printable(f"{written.path} (put it on any host with HTTPS)")),
            ("Model", printable(f"{written.name}, for {reads}")),
            ("Download", human_bytes(written.download_bytes)),
            ("Memory", f"{human_bytes(written.memory_bytes)} and the browser's own, at {written.context:,} tokens"),
        ]
    )
