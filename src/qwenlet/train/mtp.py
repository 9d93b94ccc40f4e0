"""The MTP head as a module, which transformers lacks. Its parameters have the release's names, less `mtp.`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from qwenlet.core.tensors import StoredTensor


class MtpHead(torch.nn.Module):
    def __init__(self, text_model: Any, stored: Mapping[str, StoredTensor]) -> None:
        super().__init__()
        config = copy.deepcopy(text_model.config)
        config.layer_types, width = ["full_attention"], config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([type(text_model.layers[0])(config, 0)])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            type(text_model.norm)(width, config.rms_norm_eps) for _ in range(3)
        )
        self.load_state_dict({name: torch.tensor(stored[f"mtp.{name}"].floats()) for name in self.state_dict()})

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, rotation: Any) -> Any:
        """Row p is a stand-in for the model's output there, from token p and the output before it, as in the engine."""
        before = torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
        joined = torch.cat((self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)), -1)
        return self.norm(self.layers[0](self.fc(joined.float()), position_embeddings=rotation))
