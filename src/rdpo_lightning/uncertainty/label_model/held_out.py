"""Cross-validated predictions of the labels, from the completions' features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.optimize import nnls

from ...checkpoint.feature_kappa import FeatureKappa
from ...models.features import PairFeatures

_MAX_COMPONENTS = 1024
_PAIRS_PER_CHUNK = 1024
# A principal component's prior variance is one of these [scales, 1] values, times the pair count and a power
# of the component's relative eigenvalue.
_PRIOR_SCALES = torch.tensor([0.0, *(4.0**-exponent for exponent in range(-1, 6))])[:, None]
_EIGENVALUE_POWERS = (0.5, 1.0, 1.5, 2.0)
_EM_STEPS = 50


class _MixturePrior(NamedTuple):
    """A scale mixture of zero-mean Gaussians over each principal component's coefficient.

    Attributes:
        variances: [scales, components] prior variances.
        log_mixture_weights: [scales, 1] log-probability of each scale.
        log_evidence: The log marginal likelihood of the fitted data, up to a constant.
    """

    variances: Tensor
    log_mixture_weights: Tensor
    log_evidence: float


def _compute_log_density(z_scores: Tensor, variances: Tensor) -> Tensor:
    """Return [..., scales, components] log N(z; 0, 1 + variance) of [..., components] z, up to a constant."""
    return -0.5 * (z_scores[..., None, :] ** 2 / (1 + variances) + variances.log1p())


def _fit_mixture_prior(z_scores: Tensor, variances: Tensor) -> _MixturePrior:
    """Fit the mixture weights of [scales, components] variances to [components] z-scores by EM."""
    log_densities = _compute_log_density(z_scores, variances)
    log_mixture_weights = torch.zeros_like(_PRIOR_SCALES)
    for _ in range(_EM_STEPS):
        responsibilities = (log_densities + log_mixture_weights).softmax(0)
        log_mixture_weights = responsibilities.mean(1, keepdim=True).log()
    log_evidence = (log_densities + log_mixture_weights).logsumexp(0).sum().item()
    return _MixturePrior(variances, log_mixture_weights, log_evidence)


def _find_principal_components(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest [components] eigenvalues, ascending, and the [width, components] eigenvectors."""
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    indices = (eigenvalues > 1e-5 * eigenvalues[-1]).nonzero()[-_MAX_COMPONENTS:, 0]
    return eigenvalues[indices].float(), eigenvectors[:, indices].float()


def compute_view(features: PairFeatures) -> Tensor:
    """Return [pairs, at most 1,024] differences φ⁺ − φ⁻, on the principal components if φ is wider."""
    compute_differences = FeatureKappa.fit_scaling(features).compute_differences
    if features.width <= _MAX_COMPONENTS:
        return features.map_chunks(compute_differences)
    gram = torch.zeros(features.width, features.width, dtype=torch.float64)
    for differences in map(compute_differences, features.iterate_chunks()):
        gram += differences.T @ differences
    _, basis = _find_principal_components(gram)
    return features.map_chunks(lambda chunk: compute_differences(chunk) @ basis)


def predict_held_out(differences: Tensor, group_ids: Tensor, controls: Tensor | None = None) -> Tensor:
    """Return [pairs] leave-one-group-out margins of a linear model; positive favors the chosen completion.

    In the orthonormal basis of principal components, each least-squares coefficient is a sum over pairs.
    Each is therefore shrunk independently, and leaving a group out is a subtraction. The prior is sparse,
    because a preference usually depends on few components.

    Args:
        differences: [pairs, feature_dim] features of the chosen completion minus those of the rejected one.
        group_ids: [pairs] non-negative integers. Pairs with the same ID are held out together.
        controls: [pairs, control_count] covariates that are held equal: the model is fitted to what they do
            not explain of `differences`, and applied to all of it.
    """
    residuals = differences
    if controls is not None:
        control_coefficients = torch.linalg.pinv(controls.float(), rtol=1e-4) @ differences
        residuals = differences.addmm(controls.float(), control_coefficients, alpha=-1)
    eigenvalues, eigenvectors = _find_principal_components((residuals.T @ residuals).double())
    if not len(eigenvalues):
        return torch.zeros(len(differences))
    whitening, chunk_group_ids = eigenvectors / eigenvalues.sqrt(), group_ids.split(_PAIRS_PER_CHUNK)

    group_sums = torch.zeros(int(group_ids.max()) + 1, len(eigenvalues))
    for chunk, ids in zip(residuals.split(_PAIRS_PER_CHUNK), chunk_group_ids, strict=True):
        group_sums.index_add_(0, ids, chunk @ whitening)
    # A coefficient's standard error is 1 for independent pairs, and larger if a group's pairs are correlated.
    standard_errors = group_sums.norm(dim=0).clamp(min=1)
    group_z_scores = group_sums.div_(standard_errors)
    z_scores = group_z_scores.sum(0)

    relative_eigenvalues = eigenvalues / eigenvalues[-1]
    candidate_priors = [
        _fit_mixture_prior(z_scores, len(differences) * relative_eigenvalues**power * _PRIOR_SCALES)
        for power in _EIGENVALUE_POWERS
    ]
    prior = max(candidate_priors, key=lambda candidate: candidate.log_evidence)

    # A list of small results between the large temporaries would fragment the heap by gigabytes.
    predictions = torch.empty(len(differences))
    chunks = (values.split(_PAIRS_PER_CHUNK) for values in (differences, group_ids, predictions))
    for chunk, ids, chunk_predictions in zip(*chunks, strict=True):
        held_out_z_scores = z_scores - group_z_scores[ids]
        log_densities = _compute_log_density(held_out_z_scores, prior.variances)
        responsibilities = (log_densities + prior.log_mixture_weights).softmax(1)
        shrinkage = (responsibilities * prior.variances / (1 + prior.variances)).sum(1)
        chunk_predictions[:] = (chunk @ whitening * held_out_z_scores * standard_errors * shrinkage).sum(1)
    return predictions


def stack_predictions(predictions: Sequence[Tensor]) -> Tensor:
    """Combine [pairs] predictions by non-negative least squares. The result's mean square is 1, or else 0."""
    columns = torch.stack([prediction.double() for prediction in predictions], 1)
    coefficients, _ = nnls(columns.numpy(), torch.ones(len(columns)).numpy())
    return F.normalize(columns @ torch.from_numpy(coefficients), dim=0) * math.sqrt(len(columns))
