"""Eq. 19 on a language model's hidden states: κ for any completion, in the training data or not."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError, require_supported_format
from ..models.features import PairFeatures
from ..theory import Radius

FILE_NAME = "kappa.safetensors"
CHECKPOINT_KEY = "feature_kappa"
KAPPA_FORMAT = 1
DEFAULT_RIDGE = 0.1


@dataclass(frozen=True)
class FeatureKappa:
    """κ = √(φᵀCφ), where φ is a completion's features, standardized and scaled to unit length.

    Without that scaling κ mostly measures how few tokens were averaged.

    Attributes:
        mean: [hidden size] the features' mean over the training completions.
        deviation: [hidden size] their standard deviation.
        covariance: [hidden size, hidden size] C = multiplier² (σ′(1) Σ ΔφΔφᵀ + λI)⁻¹.
    """

    mean: Tensor
    deviation: Tensor
    covariance: Tensor

    @classmethod
    def fit(cls, features: PairFeatures, multiplier: float = 1.0, ridge: float = DEFAULT_RIDGE) -> Self:
        """Fit to the training pairs' features. The labels are not used."""
        scaling = cls.fit_scaling(features)
        design = torch.zeros(features.width, features.width, dtype=torch.float64)
        for chunk in map(scaling.compute_differences, features.iterate_chunks()):
            design += chunk.T @ chunk
        covariance = multiplier**2 * Radius(ridge=ridge).covariance(design)
        return cls(scaling.mean, scaling.deviation, covariance.float().contiguous())

    @classmethod
    def fit_scaling(cls, features: PairFeatures) -> Self:
        """Return an instance without a covariance, which can compute φ only."""
        origin = features.read_pairs(0, 1)[0, 0]  # Moments about 0 would cancel where the mean is large.
        moments = torch.zeros(2, features.width, dtype=torch.float64)
        for chunk in features.iterate_chunks():
            offsets = (chunk - origin).flatten(0, 1)
            moments[0] += offsets.sum(0)
            moments[1] += offsets.square_().sum(0)
        mean_offset, mean_square = moments / (2 * len(features))
        mean = (origin + mean_offset).float()
        deviation = (mean_square - mean_offset.square()).clamp(min=0).sqrt().float()
        return cls(mean, deviation.clamp(min=1e-3 * deviation.median().item() + 1e-12), torch.empty(0))

    def compute_differences(self, features: Tensor) -> Tensor:
        """Map [pairs, 2, hidden size] features to [pairs, hidden size] φ⁺ − φ⁻."""
        chosen, rejected = self.normalize(features).unbind(1)
        return chosen - rejected

    def normalize(self, features: Tensor) -> Tensor:
        """Return [..., hidden size] φ."""
        return F.normalize((features - self.mean) / self.deviation, dim=-1)

    def __call__(self, features: Tensor) -> Tensor:
        """Map [..., hidden size] features to [...] κ."""
        normalized = self.normalize(features)
        return (normalized @ self.covariance * normalized).sum(-1).clamp(min=0).sqrt()

    def write(self, directory: Path) -> None:
        save_file(asdict(self), directory / FILE_NAME, {"format": str(KAPPA_FORMAT)})

    @classmethod
    def read(cls, directory: str | Path) -> Self | None:
        path = Path(directory) / FILE_NAME
        if not path.is_file():
            return None
        try:
            with safe_open(path, "pt") as file:
                version = int(file.metadata()["format"])
                require_supported_format(path, version, KAPPA_FORMAT)
                return cls(*(file.get_tensor(name) for name in ("mean", "deviation", "covariance")))
        except (SafetensorError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
