"""Robust DPO as PyTorch Lightning modules."""

# Lazy, so that the pure-torch parts load without Lightning or transformers.
lazy from . import objectives as objectives
lazy from . import theory as theory
lazy from .audit.audit import audit_labels
lazy from .callbacks.sample_logger import SampleLogger
lazy from .checkpoint.export import export_checkpoint, export_merged_adapter
lazy from .cleaning.clean import clean_labels
lazy from .data.columns import Columns
lazy from .data.corruption import Corruption
lazy from .data.mixture import Source
lazy from .datamodules.hh import CleanHHDataModule, HHDataModule
lazy from .datamodules.preference import PreferenceDataModule
lazy from .datamodules.sampled import IMDBDataModule, Sampling, ToxicityDataModule
lazy from .datamodules.shp import SHPDataModule
lazy from .errors import InputError
lazy from .generation.evaluation import Judging
lazy from .gridworld.datamodule import GridworldDataModule
lazy from .gridworld.environment import Gridworld
lazy from .gridworld.module import TabularModule
lazy from .models.adapters import Lora
lazy from .modules.preference import PreferenceModule
lazy from .modules.reward import RewardModule
lazy from .modules.robust_generator import RobustGenerator
lazy from .modules.sft import SFTModule
lazy from .uncertainty.ambiguity import Ambiguity
lazy from .uncertainty.base import Uncertainty
lazy from .uncertainty.context import TrainingContext
lazy from .uncertainty.features import FeatureUncertainty
lazy from .uncertainty.gradient_variance import GradientVariance
lazy from .uncertainty.graph import GraphUncertainty
lazy from .uncertainty.label_noise import LabelNoise
lazy from .uncertainty.shifts import ColumnUncertainty, ConstantShift, LengthShift, RarityShift
lazy from .uncertainty.shuffled import Shuffled
lazy from .uncertainty.style import Style

__all__ = [
    "Ambiguity",
    "CleanHHDataModule",
    "ColumnUncertainty",
    "Columns",
    "ConstantShift",
    "Corruption",
    "FeatureUncertainty",
    "GradientVariance",
    "GraphUncertainty",
    "Gridworld",
    "GridworldDataModule",
    "HHDataModule",
    "IMDBDataModule",
    "InputError",
    "Judging",
    "LabelNoise",
    "LengthShift",
    "Lora",
    "PreferenceDataModule",
    "PreferenceModule",
    "RarityShift",
    "RewardModule",
    "RobustGenerator",
    "SFTModule",
    "SHPDataModule",
    "SampleLogger",
    "Sampling",
    "Shuffled",
    "Source",
    "Style",
    "TabularModule",
    "ToxicityDataModule",
    "TrainingContext",
    "Uncertainty",
    "audit_labels",
    "clean_labels",
    "export_checkpoint",
    "export_merged_adapter",
]
