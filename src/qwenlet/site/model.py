"""A model as the browser's machine takes it: its recorded programs, its weights, and what it needs of memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.core.errors import ResourceError
from qwenlet.core.report import human_bytes
from qwenlet.core.tensors import Bytes, StoredTensor
from qwenlet.hub.locate import DownloadOptions, has_vision, locate
from qwenlet.media.sources import MediaAccess
from qwenlet.model.rope import Rope
from qwenlet.model.vision import ROPE_BASE, TABLE_SIDE
from qwenlet.runtime.budget import MemoryBudget
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.loading import predict_memory
from qwenlet.runtime.settings import Settings
from qwenlet.site.recording import Matrix, Numbering, Recording, RecordingBackend, Weights, content_of, size_of

BROWSER_BYTES = (1 << 32) - (1 << 16)  # what WebAssembly can address
WORKING_BYTES = 400 * 10**6  # allowed for activations, a picture's keys and values, and gaps in the heap
NUM_SNAPSHOTS = 4
DEFAULT_CONTEXT = 8192
MOST_PICTURE_TOKENS = 4096


@dataclass(frozen=True)
class Part:
    """What a browser loads in one go: the text model, or the vision tower."""

    facts: dict[str, Any]  # for the manifest, as machine/types.d.ts has them
    buffers: Mapping[Weights, int]  # each with its number

    @property
    def size_bytes(self) -> int:
        return sum(map(size_of, self.buffers))

    def layout(self) -> list[tuple[int, int]]:
        """The number and the size of each buffer, in the order of `content`."""
        return [(self.buffers[weights], size_of(weights)) for weights in self._in_order()]

    def content(self) -> Iterator[Bytes]:
        for weights in self._in_order():
            yield from content_of(weights)

    def _in_order(self) -> list[Weights]:
        """The largest first. An adapter's small matrices then come late, and a new one changes only the last pieces."""
        return sorted(self.buffers, key=size_of, reverse=True)


class BrowserBudget(MemoryBudget):
    """Holds a model to what a browser can address, in place of this machine's memory."""

    def require(self, needed: int, fix: str = "Choose a smaller size, or --quant q4_k_m.") -> None:
        if needed > BROWSER_BYTES:
            raise ResourceError(
                f"The model needs {human_bytes(needed)} of memory, and a browser gives a page 4 GB at most. {fix}"
            )


class RecordedModel(LoadedModel):
    """A model that can do all but generate, with the parts that a browser needs for that."""

    def __init__(self, settings: Settings, vision: bool) -> None:
        """Raises ResourceError, as early as that is known, if the model cannot fit in a browser."""
        settings = settings.model_copy(update={"speculate": False, "cache_memory": 1 << 60})
        self._backend = RecordingBackend(settings.threads)
        budget = BrowserBudget(settings, self._backend)
        download = DownloadOptions(before_download=budget.require_for)
        path = locate(settings.model, settings.quant, settings.source, download)
        budget.require(predict_memory(settings, self._backend).weights + WORKING_BYTES)
        super().__init__(settings, MediaAccess(), self._backend)
        self.facts = self.as_preset(self.preset, settings.context or DEFAULT_CONTEXT).facts
        self.text = self._text_part()
        self.vision = self._vision_part() if vision and has_vision(path, settings.mmproj) else None
        without_tower = ", --no-vision" if self.vision else ""
        budget.require(self.most_bytes, f"Choose a smaller size, a shorter --context{without_tower} or --quant q4_k_m.")

    @property
    def most_bytes(self) -> int:
        """The size of the machine's memory, of which a browser holds only what has been used."""
        plan = self.facts.memory
        weights = self.text.size_bytes + (self.vision.size_bytes if self.vision else 0)
        return weights + plan.sequence(self.facts.context) + NUM_SNAPSHOTS * plan.state + WORKING_BYTES

    def picture_limits(self) -> dict[str, Any] | None:
        """The least and the most pixels of an image, and the most tokens. None without a tower."""
        if not self.vision:
            return None
        return {"image_pixels": self._parts.tower.checkpoint().image_pixels, "most_tokens": MOST_PICTURE_TOKENS}

    def _text_part(self) -> Part:
        config = self.facts.config
        numbering = Numbering(first_buffer=1)
        table = self._parts.engine.decoder.embedding
        rope = Rope(config.rope, config.attention.rotary_size)
        facts = {
            "programs": _programs(numbering, self._backend.families[0]),
            "embedding": numbering.numbers(Matrix(table) if isinstance(table, StoredTensor) else table),
            "width": config.hidden_size,
            "num_tokens": self.facts.num_tokens,
            "vocab_size": config.vocab_size,
            "page_tokens": PAGE_TOKENS,
            "page_bytes": self.facts.memory.page,
            "state_bytes": self.facts.memory.state,
            "rope": {
                "frequencies": rope.frequencies.tolist(),
                "axes": rope.axes.tolist(),
                "amplitude": float(rope.amplitude),
            },
        }
        return Part(facts, numbering.buffers)

    def _vision_part(self) -> Part:
        tower = self._parts.tower.get()
        numbering = Numbering(first_buffer=1 + len(self.text.buffers))
        facts = {
            "programs": _programs(numbering, self._backend.families[-1]),
            "position_table": numbering.buffer(self._backend.vector(tower.checkpoint.read("position_embd.weight"))),
            "table_side": TABLE_SIDE,
            "rope_base": ROPE_BASE,
            "head_size": tower.checkpoint.width // tower.checkpoint.num_heads,
            "width": tower.checkpoint.width,
            "num_layers": tower.checkpoint.num_layers,
            "page_tokens": PAGE_TOKENS,
            "page_bytes": tower.page_bytes,
        }
        return Part(facts, numbering.buffers)


def _programs(numbering: Numbering, family: Mapping[str, Recording]) -> dict[str, Any]:
    return {name: numbering.program(recording) for name, recording in family.items()}
