"""The short name of each estimator."""

from .ambiguity import Ambiguity
from .base import Uncertainty
from .features import FeatureUncertainty
from .gradient_variance import GradientVariance
from .graph import GraphUncertainty
from .label_noise import LabelNoise
from .shifts import ColumnUncertainty, ConstantShift, LengthShift, RarityShift
from .shuffled import Shuffled
from .style import Style

ESTIMATORS: dict[str, type[Uncertainty]] = {
    "gradient_variance": GradientVariance,
    "graph": GraphUncertainty,
    "features": FeatureUncertainty,
    "label_noise": LabelNoise,
    "style": Style,
    "ambiguity": Ambiguity,
    "constant": ConstantShift,
    "length": LengthShift,
    "rarity": RarityShift,
    "column": ColumnUncertainty,
    "shuffled": Shuffled,
}
