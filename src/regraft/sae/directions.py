"""The features' directions in the model's own space."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.sae.top import Array

LEAST_NORM = 1e-12


@dataclass(frozen=True, eq=False)
class Directions:
    rows: Tensor
    """The encoder or the decoder, as [features, width]."""
    centred: bool
    """An SAE that takes off each token's mean is blind to the mean of its own rows."""

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def unscaled(self, features: Array) -> Tensor:
        rows = self.rows.index_select(0, torch.tensor(features, device=self.rows.device)).float()
        return rows.sub_(rows.mean(1, keepdim=True)) if self.centred else rows

    def of(self, features: Array) -> Tensor:
        """Unit vectors. A zero row stays zero."""
        rows = self.unscaled(features)
        return rows.div_(rows.norm(dim=1, keepdim=True).clamp_(min=LEAST_NORM))
