"""Decides whether a model of Qwen3.5's architecture gets the built-in chat format or its own template.

Qwen3.6 and 3.8 have that architecture and its vocabulary, and other templates. Qwen3.5 itself gets the built-in
format, because publishers edit the template in their GGUF files.
"""

import hashlib
import re

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.report import notice

LATER_RELEASE = re.compile(r"qwen[-_ ]?3[._][6-9](?![0-9b])", re.IGNORECASE)
LATER_VARIABLES = ("preserve_thinking", "reasoning_effort")  # which Qwen3.5's templates do not have
QWEN35_MARKUP = ("<|im_start|>", "<think>", "<function=", "<parameter=")
# The release's two templates, without white space: that of the 0.8B and 2B, and that of the larger sizes.
RELEASE_DIGESTS = ("63fc248876cb7205", "0a1188f5a5e8ca95")


def needs_own_template(checkpoint: Checkpoint) -> bool:
    """Whether a model has Qwen3.5's architecture and the template of a later release."""
    template = checkpoint.chat_template
    if checkpoint.config.architecture != "qwen35" or not template:
        return False
    return any(variable in template for variable in LATER_VARIABLES) or bool(LATER_RELEASE.search(checkpoint.title))


def notice_unused_template(checkpoint: Checkpoint) -> None:
    """Tells the user if the built-in format, which this model is getting, may not be the one that it expects."""
    template = checkpoint.chat_template
    if checkpoint.config.architecture != "qwen35" or template is None:
        return
    if not template:
        if LATER_RELEASE.search(checkpoint.title):
            notice("This file of a later Qwen has no chat template, so it gets Qwen3.5's format. Prefer one that has.")
        return
    is_gguf_patch = checkpoint.from_gguf and all(markup in template for markup in QWEN35_MARKUP)
    if not is_gguf_patch and _digest(template) not in RELEASE_DIGESTS:
        notice("The model's chat template is not Qwen3.5's, whose format is used. --file-template uses the model's.")


def _digest(template: str) -> str:
    return hashlib.sha256("".join(template.split()).encode(errors="replace")).hexdigest()[:16]
