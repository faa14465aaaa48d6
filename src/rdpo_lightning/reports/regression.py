"""Logistic regression, with 95% confidence intervals that allow for correlation within clusters."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.optimize import minimize
lazy from scipy.special import expit, ndtri, stdtrit

from .intervals import Estimate, Interval

# The standard deviation of the normal prior on each standardized coefficient, in log-odds. It keeps the fit
# finite if a covariate separates the targets, or is collinear with others, or is zero.
PRIOR_SCALE = 2.5
_UPPER_QUANTILE = 0.975


class Regression(NamedTuple):
    """[covariates] log-odds per unit of each covariate, and the bounds of their intervals."""

    coefficients: NDArray
    lower: NDArray
    upper: NDArray


def fit_logistic_regression(
    covariates: ArrayLike,
    targets: ArrayLike,
    cluster_ids: ArrayLike,
    weights: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
) -> Regression:
    """Fit targets ≈ σ(offsets + covariates·coefficients), with no intercept.

    Args:
        covariates: [pairs, covariates].
        targets: [pairs] in [0, 1].
        cluster_ids: [pairs]. Pairs with the same id may be correlated.
        weights: [pairs] the number of observations that each pair counts as.
        offsets: [pairs] fixed log-odds.
    """
    design, outcomes = np.asarray(covariates, np.float64), np.asarray(targets, np.float64)
    if not design.shape[1]:
        return Regression(*np.empty((3, 0)))
    counts = np.ones(len(design)) if weights is None else np.asarray(weights, np.float64)
    base_logits = np.zeros(len(design)) if offsets is None else np.asarray(offsets, np.float64)
    scales = _compute_scales(design, counts)
    design = design / scales
    ridge = np.eye(len(scales)) / PRIOR_SCALE**2

    def compute_loss_and_gradient(coefficients: NDArray) -> tuple[float, NDArray]:
        logits = base_logits + design @ coefficients
        loss = counts @ (np.logaddexp(0, logits) - outcomes * logits)
        gradient = (counts * (expit(logits) - outcomes)) @ design
        return loss + coefficients @ ridge @ coefficients / 2, gradient + ridge @ coefficients

    def compute_curvatures(coefficients: NDArray) -> NDArray:
        probabilities = expit(base_logits + design @ coefficients)
        return counts * probabilities * (1 - probabilities)

    def compute_hessian(coefficients: NDArray) -> NDArray:
        return (design.T * compute_curvatures(coefficients)) @ design + ridge

    coefficients = minimize(
        compute_loss_and_gradient, np.zeros(len(scales)), method="dogleg", jac=True, hess=compute_hessian
    ).x
    covariance = np.linalg.inv(compute_hessian(coefficients))
    residuals = counts * (outcomes - expit(base_logits + design @ coefficients))
    curvatures = compute_curvatures(coefficients)
    _, cluster_indices = np.unique(cluster_ids, return_inverse=True)
    clustered_half_widths = [
        _compute_clustered_half_width(
            np.bincount(cluster_indices, residuals * sensitivities),
            np.bincount(cluster_indices, curvatures * sensitivities**2),
        )
        for sensitivities in covariance @ design.T
    ]
    half_widths = np.maximum(ndtri(_UPPER_QUANTILE) * np.sqrt(covariance.diagonal()), clustered_half_widths)
    return Regression(
        coefficients / scales, (coefficients - half_widths) / scales, (coefficients + half_widths) / scales
    )


def estimate_controlled_rate(wins: ArrayLike, differences: NDArray, cluster_ids: ArrayLike) -> Estimate:
    """Return the rate of [pairs] `wins` that a regression predicts where [pairs, k] `differences` are 0."""
    fit = fit_logistic_regression(np.insert(differences, 0, 1, axis=1), wins, cluster_ids)
    rate, low, high = (float(expit(logits[0])) for logits in fit)
    return Estimate(rate, Interval(low, high))


def _compute_scales(design: NDArray, counts: NDArray) -> NDArray:
    """Return each column's root mean square, or 1 for a column of zeros.

    Zeros are left out, as they would weaken the prior of a rare feature, which needs it most.
    """
    nonzero_counts = counts @ (design != 0)
    mean_squares = np.divide(
        counts @ design**2, nonzero_counts, out=np.ones(design.shape[1]), where=nonzero_counts > 0
    )
    return np.sqrt(mean_squares)


def _compute_clustered_half_width(influences: NDArray, variances: NDArray) -> float:
    """Return half of a coefficient's sandwich interval, from each cluster's influence and expected variance.

    The degrees of freedom follow the effective number of clusters, which is small if a few of them hold most
    of the information about this coefficient.
    """
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    degrees_of_freedom = max(1 / np.square(shares).sum() - 1, 1)
    # The influences sum to the prior's pull, which is no evidence of variation between clusters.
    variance = np.square(influences - shares * influences.sum()).sum() * (1 + 1 / degrees_of_freedom)
    return float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * np.sqrt(variance))
