"""Decides whether a model fits in memory, before it is downloaded and again before it is loaded.

What is free understates what can be had: macOS reports about 2 of 8 GB, and compresses the rest on demand. So on the
CPU only a model that is larger than the whole memory is refused, and one that is larger than what is free gets a
warning. A GPU's memory does not give way.
"""

from qwenlet.backends.devices import asked_for
from qwenlet.checkpoint.embedder import holds_embedder
from qwenlet.checkpoint.safetensors_model import read_folder_config
from qwenlet.core.errors import ResourceError
from qwenlet.core.ops import Backend
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import available_memory, memory_capacity
from qwenlet.hub.locate import PendingDownload
from qwenlet.quantize.convert import default_recipe, outline
from qwenlet.runtime.memory import PYTHON_BYTES, MemoryPlan, plan_memory
from qwenlet.runtime.settings import Settings

RESIDENT_SHARE = 0.9  # of a GGUF file, at the least: an embedding that is not the output head stays on disk
LARGEST_RUNTIME_BYTES = 400 * 10**6  # that is assumed of a GGUF file whose header has not been read
ASSURED_TOKENS = 32_768  # a conversation of this length gets its KV cache even when little memory is free


def least_bytes(plan: MemoryPlan) -> int:
    """What a model takes to answer at all."""
    return plan.weights + plan.runtime + plan.sequence(1)


def cache_budget(settings: Settings, backend: Backend, plan: MemoryPlan, context: int, free_bytes: int) -> int:
    """The bytes for the KV cache and snapshots, given what was free before the model was loaded.

    By default that is half of what the model leaves free, or more if one full context needs it.
    """
    if settings.cache_memory:
        return settings.cache_memory
    if not backend.is_gpu:
        assured = min(plan.conversation(min(context, ASSURED_TOKENS)), memory_capacity())
        free_bytes = max(free_bytes, assured, least_bytes(plan))
    spare = free_bytes - plan.weights - plan.runtime
    return max(spare // 2, min(plan.sequence(context), spare))


class MemoryBudget:
    """The memory for one model. It warns at most once."""

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._has_warned = False

    @property
    def may_leave_gpu(self) -> bool:
        """Whether the model runs on the CPU if the GPU is too small for it."""
        return self._backend.is_gpu and asked_for(self._settings.device) == "auto"

    def require(self, needed: int) -> None:
        """Raises ResourceError if this much cannot fit, and warns if it is not free."""
        if self._backend.is_gpu and needed <= self._backend.free_bytes():
            return
        if (self._backend.is_gpu and not self.may_leave_gpu) or needed > memory_capacity():
            raise self.too_large(needed)
        free = available_memory()
        if needed > free and not self._has_warned:
            self._has_warned = True
            notice(
                "The model needs %s of memory, and %s are free. The system will have to compress or swap out other "
                "programs. If it runs slowly or is stopped, close some or choose a smaller size.",
                human_bytes(needed),
                human_bytes(free),
            )

    def require_for(self, download: PendingDownload) -> None:
        """The same for a model whose weights are about to be downloaded."""
        self.require(self._estimate(download))

    def warn_for(self, download: PendingDownload) -> None:
        """The same with no refusal, for a model that may be meant for another machine."""
        try:
            self.require_for(download)
        except ResourceError as error:
            notice("It is downloaded all the same, but will not run here. %s", error)

    def too_large(self, needed: int) -> ResourceError:
        """The error for a model that does not fit."""
        if self._backend.is_gpu and not self.may_leave_gpu:
            return ResourceError(
                f"The model needs {human_bytes(needed)} of the GPU's memory, and "
                f"{human_bytes(self._backend.free_bytes())} are free. Close other programs, or choose a smaller size "
                "or --quant q4_k_m or --device cpu."
            )
        return ResourceError(
            f"The model needs {human_bytes(needed)} of memory, and {human_bytes(available_memory())} are free, of "
            f"{human_bytes(memory_capacity())} at most. Choose a smaller size or --quant q4_k_m."
        )

    def _estimate(self, download: PendingDownload) -> int:
        """It errs on the low side, since it may refuse."""
        if not download.path.is_dir():
            runtime = min(PYTHON_BYTES + download.size_bytes // 4, LARGEST_RUNTIME_BYTES)
            return int(RESIDENT_SHARE * download.size_bytes) + runtime
        if holds_embedder(download.path):
            return PYTHON_BYTES + download.size_bytes // 4  # 8 bits for each 32
        config = read_folder_config(download.path)
        recipe = "bf16" if self._settings.exact else self._settings.quant or default_recipe(config)
        return least_bytes(plan_memory(self._backend, outline(config, recipe), self._settings.kv_type))
