"""/props, from which clients learn the context size and what the model can take."""

from qwenlet.chat.prompt import Prompt
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import ServedModel


def props(served: ServedModel) -> Json:
    """GET /props."""
    facts = served.model.facts
    sampling = served.model.prepare_completion(Prompt([0], raw=True), served.defaults).sampling
    params = sampling.model_dump(exclude={"logit_bias", "seed"})
    params["repeat_penalty"] = sampling.repetition_penalty
    params["n_predict"] = served.defaults.max_tokens or -1
    return {
        "default_generation_settings": {"n_ctx": facts.context, "params": params},
        "model_alias": served.name,
        "model_path": served.name,  # clients show it, and the real path is none of their business
        "modalities": {"vision": facts.config.architecture == "qwen35", "audio": False},
        "build_info": "qwenlet",
        "is_sleeping": False,
    }
