"""The MTP head as a module, which transformers lacks. Its parameters have the release's names, less `mtp.`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from qwenlet.core.tensors import StoredTensor


class MtpHead(torch.nn.Module):
    """One attention layer, built from the classes of the text model that it drafts for."""

    def __init__(self, text_model: Any, stored: Mapping[str, StoredTensor]) -> None:
        super().__init__()
        config = copy.deepcopy(text_model.config)
        config.layer_types = ["full_attention"]
        width = config.hidden_size
        layer_class = type(text_model.layers[0])
        norm_class = type(text_model.norm)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([layer_class(config, 0)])
        self.norm = norm_class(width, config.rms_norm_eps)
        self.pre_fc_norm_embedding = norm_class(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm_class(width, config.rms_norm_eps)
        self.load_state_dict({name: torch.tensor(stored[f"mtp.{name}"].floats()) for name in self.state_dict()})

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, rotation: Any) -> Any:
        """Predicts the model's output at each position from that token and the output before it, as the engine does.

        The inputs and the result are [examples, tokens, width].
        """
        before = torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
        joined = torch.cat((self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)), -1)
        return self.norm(self.layers[0](self.fc(joined.float()), position_embeddings=rotation))
