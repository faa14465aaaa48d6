"""A tuned model's reward at a target KL. Under most methods, reward increases with the KL alone."""

import math
import re
from typing import NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ..distributed.collectives import all_gather_concatenated
from ..errors import DivergedError
from ..generation.evaluation import SampleEvaluation
from ..generation.prompt_set import PromptSet, Samples
from ..generation.scoring import score_completions
from ..modules.preference import PreferenceModule

# Samples whose KL is within this ratio of the target are close enough to be corrected to it.
MAX_KL_RATIO = 1.2
_MAX_ATTEMPTS = 10
# With few prompts, one sample for each is too noisy to use for more attempts than this.
_SINGLE_SAMPLE_ATTEMPTS = 4
_MAX_SCALE_FACTOR = 4.0


class Measurement(NamedTuple):
    scale: float
    kl: float
    samples: Samples


def predict_scale(history: list[tuple[float, float]], target_kl: float) -> float:
    """Return the scale that should reach `target_kl`, given (scale, KL) so far. KL is nearly a power law."""
    scale, kl = history[-1]
    if kl <= 0:
        return scale * _MAX_SCALE_FACTOR
    exponent = 2.0
    distinct_points = [
        (other_scale, other_kl)
        for other_scale, other_kl in history
        if other_kl > 0 and abs(math.log(other_kl / kl)) > 0.3 and other_scale != scale
    ]
    if distinct_points:
        other_scale, other_kl = min(distinct_points, key=lambda point: abs(math.log(point[1] / target_kl)))
        exponent = min(max(math.log(other_kl / kl) / math.log(other_scale / scale), 1.0), 4.0)
    return scale * min((target_kl / kl) ** (1 / exponent), _MAX_SCALE_FACTOR)


def _list_initial_values(module: PreferenceModule) -> list[tuple[nn.Parameter, Tensor]]:
    """Return the parameters to rescale, each with its initial value. A new adapter is linear in its B."""
    trained = {
        name: parameter
        for name, parameter in module.policy.model.named_parameters()
        if parameter.requires_grad
    }
    initial = dict(module.spec.attach_adapters(module.spec.load_initial_model()).named_parameters())
    if module.spec.lora:  # The random factor stays as trained, and the other starts at 0.
        trained = {
            name: value for name, value in trained.items() if not re.search(r"lora_(A|embedding_B)\.", name)
        }
    return [(parameter, initial[name].detach()) for name, parameter in trained.items()]


class EqualKLEvaluation(Callback):
    """Rescales the training update until samples have the target KL, and scores those samples in `test`.

    Attributes:
        metrics: The last test's reward at that KL, the scale that gave it, and the reward and KL as trained.
        curve: Its (KL, reward) at the reference and at each scale that was tried.
    """

    def __init__(self, evaluation: SampleEvaluation, target_kl: float) -> None:
        self.evaluation = evaluation
        self.target_kl = target_kl
        self.metrics: dict[str, float] = {}
        self.curve: list[tuple[float, float]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, PreferenceModule)
        # This runs for `fit` too, so that an invalid sampling option fails before training.
        pl_module.check_can_sample(self.evaluation.judging.new_tokens, "--model.reward_model")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PreferenceModule)
        prompts = self.evaluation.select_prompts(pl_module.build_sampling_context())
        with pl_module.provide_reference() as reference:
            points = [Measurement(0.0, 0.0, prompts.sample(reference, 1, stream=1))]
        points += self._search_scale(pl_module, prompts)
        exchanges = [exchange for point in points for exchange in prompts.build_exchanges(point.samples)]
        scores = self.evaluation.score(exchanges, prompts.context, uses_fp32=False)
        scores_by_point = scores.split([len(point.samples.logps) for point in points])
        rewards = [all_gather_concatenated(point_scores).mean().item() for point_scores in scores_by_point]
        # Near the reference, reward grows as the square root of KL.
        reward = rewards[0] + (rewards[-1] - rewards[0]) * math.sqrt(self.target_kl / points[-1].kl)
        self.metrics = {
            "reward at equal KL": reward,
            "reward": rewards[1],
            "KL": points[1].kl,
            "scale": points[-1].scale,
        }
        self.curve = [(point.kl, point_reward) for point, point_reward in zip(points, rewards, strict=True)]

    @torch.no_grad()
    def _search_scale(self, module: PreferenceModule, prompts: PromptSet) -> list[Measurement]:
        """Search from scale 1 until the KL is near `target_kl`. Early attempts draw one sample per prompt."""
        endpoints = [
            (parameter, initial, parameter.to("cpu", copy=True))
            for parameter, initial in _list_initial_values(module)
        ]

        def rescale(scale: float) -> None:
            for parameter, initial, trained in endpoints:
                parameter.copy_(trained.lerp(initial.to(trained), 1 - scale))
            torch.clear_autocast_cache()

        points: list[Measurement] = []
        scale, sample_count, max_sample_count = 1.0, 1, self.evaluation.judging.samples
        try:
            for _ in range(_MAX_ATTEMPTS):
                rescale(scale)
                samples = prompts.sample(module.policy, sample_count, stream=0)
                with module.provide_reference() as reference:
                    device_context = prompts.context.device_context
                    reference_logps = score_completions(
                        reference, device_context, prompts.prompt_ids, samples.token_ids
                    )
                points.append(
                    Measurement(
                        scale, all_gather_concatenated(samples.logps - reference_logps).mean().item(), samples
                    )
                )
                ratio = points[-1].kl / self.target_kl
                if sample_count == max_sample_count and 1 / MAX_KL_RATIO <= ratio <= MAX_KL_RATIO:
                    return points
                sample_count = (
                    max_sample_count if 0.5 <= ratio <= 2 or len(points) >= _SINGLE_SAMPLE_ATTEMPTS else 1
                )
                reliable_points = points[_SINGLE_SAMPLE_ATTEMPTS:] or points
                scale = predict_scale([(point.scale, point.kl) for point in reliable_points], self.target_kl)
        finally:
            rescale(1.0)
        raise DivergedError(
            f"rescaling did not reach kl={self.target_kl:g} in {_MAX_ATTEMPTS} attempts; "
            f"the last KL was {points[-1].kl:.3g}"
        )
