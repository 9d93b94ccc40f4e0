"""`qwenlet info --verify`: one report on whether a model runs rightly on this machine, and how fast."""

import platform
import random
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil

import qwenlet
from qwenlet.backends.devices import asked_for, usable_gpu
from qwenlet.backends.proof import Verdict, prove
from qwenlet.chat.messages import Messages
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply
from qwenlet.checkpoint.vision import NoVisionTower
from qwenlet.core.errors import DownloadError
from qwenlet.core.json import Json
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import default_threads
from qwenlet.diagnostics.reference import TOLERANCE, LogitsCheck, compare_with_transformers, red_dot_question
from qwenlet.diagnostics.speed import timed_run
from qwenlet.hub.locate import locate_original
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

FACT = "What is the capital of France?"
WEATHER = "What is the weather in Rome?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
GREEDY = Options(temperature=0, think=False, max_tokens=128)
DRAFTED_QUESTIONS = (FACT, "Count to 20.", "Say hello in Japanese.")
REPLY_TOKENS = 48
PREFILL_TOKENS = 256
DECODE_TOKENS = 32
POOR_DRAFT_SHARE = 0.5


@dataclass(frozen=True)
class QuestionResult:
    """A question, and what came of it."""

    question: str
    answer: str
    right: bool | None  # None if it could not be asked; `answer` then says why


@dataclass(frozen=True)
class DraftAcceptance:
    """The MTP head's first drafts over a few greedy replies."""

    drafts: int
    accepted: int


@dataclass(frozen=True)
class TokenRates:
    """Tokens a second in one short run. The first two follow random tokens; the last is a real reply."""

    prefill: float
    decode: float
    reply: float


@dataclass(frozen=True)
class Checkup:
    """The report. Its fields are the keys of the JSON output."""

    model: str
    versions: dict[str, str]
    platform: str
    hardware: str
    backend: str
    devices: dict[str, Verdict]
    answers: dict[str, QuestionResult]
    reply: str  # to FACT
    mtp: DraftAcceptance | None
    speed: TokenRates
    checks: dict[str, LogitsCheck]  # empty without transformers or safetensors

    @property
    def passed(self) -> bool:
        """With the same logits as transformers, a wrong answer is the model's own and no failure."""
        if not all(verdict.agrees for verdict in self.devices.values()):
            return False
        if self.checks:
            return all(check.passed for check in self.checks.values())
        return all(answer.right is not False for answer in self.answers.values())

    def as_json(self) -> Json:
        return asdict(self) | {"passed": self.passed}

    def rows(self) -> list[tuple[str, str]]:
        """The report for people, as a table of two columns."""
        rows = [
            ("Model", self.model),
            ("Versions", ", ".join(f"{package} {version}" for package, version in self.versions.items())),
            ("System", self.platform),
            ("Hardware", self.hardware),
            ("Kernels", self.backend),
        ]
        rows += [(f"Device {device}", verdict.summary) for device, verdict in self.devices.items()]
        rows += [(kind.capitalize(), _answer_row(answer)) for kind, answer in self.answers.items()]
        if not self.answers:
            rows.append(("Sample", f"{FACT} {self.reply!r:.200}"))
        rows += [(kind.capitalize(), _logits_row(check)) for kind, check in self.checks.items()]
        if not self.checks:
            rows.append(("Logits", "not compared with transformers, which needs safetensors and the `train` extra"))
        rows.append(("MTP", _drafts_row(self.mtp)))
        speed = f"prefill {self.speed.prefill:.0f}, decode {self.speed.decode:.1f}, a real reply {self.speed.reply:.1f}"
        return [*rows, ("Tokens a second", speed)]


def check_up(settings: Settings) -> Checkup:
    """Checks the devices, then the model as `run` would load it, and last its original weights if that can be done."""
    threads = settings.threads or default_threads()
    devices = {}
    for device in _devices_to_check(settings):
        notice("Checking --device %s against the CPU ...", device)
        devices[device] = prove(device, threads)
    with LoadedModel(settings, MediaAccess()) as model:
        notice("Asking the model ...")
        answers = _ask_known_questions(model)
        reply, drafts = _greedy_replies(model)
        speed = _rates(model)
    checks = {}
    if find_spec("torch") and find_spec("transformers"):
        original = locate_original(settings.model, settings.source)
        checks = compare_with_transformers(original, settings) if original.is_dir() else {}
    return Checkup(
        model=Path(settings.model).name,
        versions=_versions(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}, Python {platform.python_version()}",
        hardware=_hardware(threads),
        backend=model.facts.kernels,
        devices=devices,
        answers=answers,
        reply=reply,
        mtp=drafts,
        speed=speed,
        checks=checks,
    )


def _devices_to_check(settings: Settings) -> list[str]:
    device = asked_for(settings.device)
    if device == "auto":
        gpu = usable_gpu()
        return [gpu] if gpu else []
    return [] if device == "cpu" else [device]


def _ask_known_questions(model: LoadedModel) -> dict[str, QuestionResult]:
    """A fact for any chat model, and for Qwen3.5 a tool call and an image too."""
    if model.facts.is_base:
        return {}
    fact = _reply(model, FACT, Options()).content
    answers = {"fact": QuestionResult(FACT, fact, "Paris" in fact)}
    if model.facts.config.architecture == "qwen35":
        answers["tool call"] = _ask_for_a_call(model)
        answers["picture"] = _ask_about_a_picture(model)
    return answers


def _reply(model: LoadedModel, messages: Messages, options: Options) -> Reply:
    return model.generate([model.prepare_chat(messages, options.over(GREEDY))])[0]


def _ask_for_a_call(model: LoadedModel) -> QuestionResult:
    reply = _reply(model, WEATHER, Options(tools=[WEATHER_TOOL]))
    if not reply.tool_calls:
        return QuestionResult(WEATHER, reply.content, False)
    call = reply.tool_calls[0]
    right = call.name == "get_weather" and "Rom" in str(call.arguments.get("city"))
    return QuestionResult(WEATHER, f"{call.name}({call.arguments})", right)


def _ask_about_a_picture(model: LoadedModel) -> QuestionResult:
    question = red_dot_question()
    try:
        answer = _reply(model, question.messages, Options(image_tokens=16)).content
    except (NoVisionTower, DownloadError) as error:
        return QuestionResult(question.text, str(error), None)
    return QuestionResult(question.text, answer, "red" in answer.lower().replace("*", " ").replace(",", " ").split())


def _greedy_replies(model: LoadedModel) -> tuple[str, DraftAcceptance | None]:
    questions = DRAFTED_QUESTIONS if model.facts.config.has_mtp else [FACT]
    runs = [model.check_drafts(model.prompt(text, Options(think=False)), REPLY_TOKENS) for text in questions]
    drafts = DraftAcceptance(sum(run.num_drafts for run in runs), sum(run.num_accepted for run in runs))
    return model.tokenizer.decode(runs[0].tokens), drafts if drafts.drafts else None


def _rates(model: LoadedModel) -> TokenRates:
    length = min(PREFILL_TOKENS, model.facts.context // 2)
    num_decoded = min(DECODE_TOKENS, length - 1)
    prompt = random.Random(0).choices(range(model.facts.num_tokens), k=length)
    timing = timed_run(model, [prompt], num_decoded + 1)
    usage = _reply(model, "Count to 20.", Options(max_tokens=REPLY_TOKENS)).usage
    reply = (usage.completion_tokens - 1) / usage.completion_seconds if usage.completion_seconds else 0
    return TokenRates(length / timing.prefill_seconds, num_decoded / timing.decode_seconds, reply)


def _versions() -> dict[str, str]:
    versions = {"qwenlet": qwenlet.__version__}
    for package in ("transformers", "torch", "mlx"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _hardware(threads: int) -> str:
    memory = human_bytes(psutil.virtual_memory().total)
    return f"{_processor()}, {psutil.cpu_count(logical=False)} cores ({threads} threads used), {memory} of memory"


def _processor() -> str:
    if platform.system() == "Darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _answer_row(answer: QuestionResult) -> str:
    if answer.right is None:
        return f"not asked. {answer.answer}"
    return f"{'right' if answer.right else 'WRONG'}: {answer.question} {answer.answer!r:.200}"


def _logits_row(check: LogitsCheck) -> str:
    tokens = f"{check.tokens} tokens, {'the same as' if check.same_tokens else 'NOT those of'} transformers"
    logits = f"logits off by {check.error:.1e} of their range (limit {TOLERANCE:g})"
    return f"{'ok' if check.passed else 'FAILED'}: {tokens}; {logits}"


def _drafts_row(drafts: DraftAcceptance | None) -> str:
    if not drafts:
        return "the model has no MTP head"
    share = drafts.accepted / drafts.drafts
    doubt = ", which is low for a trained head" if share < POOR_DRAFT_SHARE else ""
    return f"{drafts.accepted} of {drafts.drafts} first drafts right ({share:.0%}){doubt}"
