"""Lets several names share one set of loaded weights, and one path have several."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from qwenlet.chat.messages import Messages
from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.core.errors import ContextError
from qwenlet.hub.presets import Preset
from qwenlet.runtime.loaded import LoadedModel


class _VariantPath(type(Path())):  # type: ignore[misc]
    """Two of them are equal only if their variants are too. Each is equal to the plain path."""

    variant: Hashable = None

    def __eq__(self, other: object) -> bool:
        return bool(super().__eq__(other) is True and self.variant == getattr(other, "variant", self.variant))

    def __hash__(self) -> int:
        return int(super().__hash__())


def variant_path(path: Path, variant: Hashable) -> Path:
    """What identifies a path that is loaded with certain settings."""
    marked = _VariantPath(path)
    marked.variant = variant
    return marked


class PresetModel(LoadedModel):
    """A loaded model as one preset has it, for the length of a request. It shares every part of that model."""

    def __init__(self, model: LoadedModel, preset: Preset, context: int | None) -> None:
        vars(self).update(vars(model))
        self._preset = preset
        self.facts = replace(model.facts, context=min(context or model.facts.context, model.facts.context))

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        return super().prompt(self._preset.conversation(messages), options)

    def prepare_chat(self, messages: Messages, options: Options) -> PreparedRequest:
        return self._within_context(super().prepare_chat(self._preset.conversation(messages), options))

    def prepare_completion(self, prompt: Prompt, options: Options) -> PreparedRequest:
        return self._within_context(super().prepare_completion(prompt, options))

    def _within_context(self, prepared: PreparedRequest) -> PreparedRequest:
        room = self.facts.context - len(prepared.prompt.ids)
        if room < 1:
            raise ContextError(len(prepared.prompt.ids), self.facts.context)
        return replace(prepared, max_tokens=min(prepared.max_tokens, room))
