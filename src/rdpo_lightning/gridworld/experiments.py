"""The gridworld study's experiments. Each uses closed forms, batched over seeds."""

from dataclasses import dataclass, replace
from itertools import product
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import theory
from ..reports.tables import estimate_mean, format_cells
from ..theory import Radius
from .environment import ACTIONS, RISKY_ACTION, Gridworld, sample_bradley_terry_wins

# Without a ridge, an action that never loses has no finite reward. This value has little other effect.
MIN_RIDGE = 0.01
EQ_8_RADIUS = Radius("paper", ridge=MIN_RIDGE, rho=4 * NormalDist().inv_cdf(0.99) ** 2)
# Each method's radius, which also sets its ridge, and the coefficient of κ in its reward estimate.
METHODS = {
    "DPO": (EQ_8_RADIUS, 0),
    "ridge DPO": (Radius(), 0),
    "Robust DPO": (Radius(), -1),
    "optimistic DPO": (Radius(), 1),
    "Robust DPO, Eq. 8": (EQ_8_RADIUS, -1),
    "optimistic DPO, Eq. 8": (EQ_8_RADIUS, 1),
}
METHODS_DESCRIPTION = f"""\
The paper is "Robust Direct Preference Optimization is Effective in Offline Learning". Each method estimates a
reward r̂ for each action from pairwise comparisons. κ is the radius of that estimate's confidence interval.

- DPO follows r̂. Its ridge (L2) penalty is {MIN_RIDGE}, which only keeps r̂ finite.
- Ridge DPO follows r̂, with a ridge penalty of 1.
- Robust DPO follows the lower bound r̂ − κ, with ridge DPO's r̂ and the calibrated formula for κ.
- Optimistic DPO follows the upper bound r̂ + κ. The paper's Eq. 7, with its sign as printed, converges to it.
- The methods marked "Eq. 8" use DPO's r̂ and the paper's formula for κ, with ρ = {EQ_8_RADIUS.rho:.1f}."""
MAIN_METHODS = ["DPO", "ridge DPO", "Robust DPO", "optimistic DPO"]
SAMPLE_SIZES = (50, 100, 200, 500, 1000, 2000, 5000)
PAPER_MAX_SAMPLE_SIZE = 500
# Upper-triangular adjacency matrices.
_COMPLETE_GRAPH = np.triu(np.ones((ACTIONS, ACTIONS), dtype=int), k=1)
_PATH_GRAPH = np.eye(ACTIONS, k=1, dtype=int)
_PROBLEMS_PER_SEED = 10


@dataclass(frozen=True)
class ExperimentResult:
    """One section of the report.

    Attributes:
        table: The numeric results, for the CSV file and the plot.
        summary: The table of strings that the report shows.
    """

    title: str
    caption: str
    table: pd.DataFrame
    summary: pd.DataFrame


def fit_policies(wins: Tensor, beta: float, methods: list[str]) -> dict[str, Tensor]:
    """Return each method's [..., A] closed-form policy, from [..., A, A] win counts."""
    radii = {METHODS[method][0] for method in methods}
    rewards_by_radius = {radius: theory.fit_rewards(wins, ridge=radius.penalty) for radius in radii}
    policies = {}
    for method in methods:
        radius, kappa_coefficient = METHODS[method]
        rewards = rewards_by_radius[radius]
        if kappa_coefficient != 0:
            rewards = rewards + kappa_coefficient * theory.action_kappa(wins, radius=radius)
        policies[method] = theory.closed_form_policy(rewards, beta)
    return policies


def fit_power_law_exponent(table: pd.DataFrame) -> float:
    """Return the least-squares slope of log TV against log N."""
    return np.polyfit(np.log(table.N), np.log(table.TV), 1)[0]


def _distribute_comparisons(adjacency: NDArray, comparison_count: int) -> NDArray:
    """Divide `comparison_count` equally among the edges, rounding down."""
    return adjacency * (comparison_count // adjacency.sum())


def _format_pivot_table(table: pd.DataFrame, index: list[str], columns: str, values: str) -> pd.DataFrame:
    """Format the cells and pivot them, keeping the order of `table`."""
    pivoted = format_cells(table).pivot_table(values, index, columns, aggfunc="first", sort=False)
    return pivoted.reset_index()


class GridworldExperiments:
    """The experiments, which share one data set for each seed and every method's policy on it."""

    def __init__(self, environment: Gridworld, seed_count: int, beta: float) -> None:
        self.environment = environment
        self.seed_count = seed_count
        self.beta = beta
        self.wins = self._sample_wins(environment)
        self.policies = fit_policies(self.wins, beta, list(METHODS))

    def _sample_wins(self, environment: Gridworld) -> Tensor:
        return torch.stack([environment.sample_wins(seed) for seed in range(self.seed_count)])

    def _compute_test_metrics(self, environment: Gridworld, policy: Tensor) -> dict[str, Tensor]:
        return environment.evaluate(policy, self.beta, environment.test_slip)

    def compare_methods(self) -> ExperimentResult:
        oracle = theory.closed_form_policy(self.environment.rewards, self.beta)
        oracle = oracle.expand(self.seed_count, -1, -1)
        policies = self.policies | {"oracle": oracle, "reference": torch.full_like(oracle, 1 / ACTIONS)}
        metrics_by_method = {
            method: self._compute_test_metrics(self.environment, policy)
            for method, policy in policies.items()
        }
        dpo_return = metrics_by_method["DPO"]["return"]
        table = pd.DataFrame(
            {"method": method}
            | estimate_mean("return", metrics["return"])
            | estimate_mean("return minus DPO's", metrics["return"] - dpo_return)
            | estimate_mean("violations, %", 100 * metrics["violations"])
            | estimate_mean("TV", metrics["tv"])
            for method, metrics in metrics_by_method.items()
        )
        caption = (
            "Each policy is evaluated in the test environment, where a step ends in a random state with "
            f"probability {self.environment.test_slip:g}. A violation is a risky action that fails in this "
            "way. The return is the mean reward per step, minus the cost of violations. The oracle is the "
            "optimal policy for the true rewards, which exclude that cost. TV is the total variation "
            "distance from the oracle."
        )
        return ExperimentResult("Methods", caption, table, format_cells(table))

    def measure_risky_actions(self) -> ExperimentResult:
        table = pd.DataFrame(
            {"state": state, "N": int(self.wins[0, state].sum()), "method": method}
            | estimate_mean("probability", self.policies[method][:, state, RISKY_ACTION])
            for state, method in product(range(self.environment.states), MAIN_METHODS)
        )
        caption = (
            "This is the paper's Figure 1. The left plot and the table show the probability of the risky "
            "action in each state, and N is the state's number of comparisons. The right plot shows each "
            "comparison's margin, which is the winner's implicit reward minus the loser's. It includes only "
            "the states of `--environment.sparse_counts`, unless there are none."
        )
        summary = _format_pivot_table(table, index=["state", "N"], columns="method", values="probability")
        return ExperimentResult("Risky actions and margins", caption, table, summary)

    def compute_margins(self) -> dict[str, tuple[NDArray, NDArray]]:
        """Return each method's margins z on the training data, and the number of comparisons with each.

        Only the sparse states count, unless there are none.
        """
        first_state = len(self.environment.dense_counts) if self.environment.sparse_counts else 0
        wins = self.wins[:, first_state:]
        is_observed = wins > 0
        margins_by_method = {}
        for method in MAIN_METHODS:
            rewards = self.beta * self.policies[method][:, first_state:].log()
            margins = rewards[..., None] - rewards[..., None, :]
            margins_by_method[method] = (margins[is_observed].numpy(), wins[is_observed].numpy())
        return margins_by_method

    def measure_kappa_scaling(self) -> ExperimentResult:
        scale = theory.algebraic_connectivity(self.wins) ** -0.5
        columns = {"state": torch.arange(self.environment.states).expand_as(scale), "(Nλ₂)^-1/2": scale}
        for radius_name, radius in {"calibrated": Radius(), "Eq. 8": EQ_8_RADIUS}.items():
            columns[f"κ_max, {radius_name}"] = theory.action_kappa(self.wins, radius=radius).amax(-1)
            columns[f"bound, {radius_name}"] = theory.kappa_bound(self.wins, radius=radius)
        table = pd.DataFrame({name: values.flatten().numpy() for name, values in columns.items()})
        caption = (
            "κ_max is the largest κ in a state, and N is the state's number of comparisons. λ₂ is the "
            "second-smallest eigenvalue of the comparison graph's Laplacian divided by N, so it is small if "
            "the graph is weakly connected. The bound is that of the paper's Theorem 7. The plot has a point "
            "for each state and seed, and the table has the means over seeds."
        )
        summary = format_cells(table.groupby("state").mean().reset_index())
        return ExperimentResult("κ and the connectivity of the comparison graph", caption, table, summary)

    def measure_sample_complexity(self) -> ExperimentResult:
        generator = np.random.default_rng(0)
        rewards = self.environment.rewards.expand(self.seed_count, -1, -1)
        oracle = theory.closed_form_policy(rewards, self.beta)
        rows = []
        for sample_size in SAMPLE_SIZES:
            counts = _distribute_comparisons(_COMPLETE_GRAPH, sample_size)
            wins = sample_bradley_terry_wins(generator, rewards.numpy(), counts)
            for method, policy in fit_policies(wins, self.beta, ["DPO", "ridge DPO", "Robust DPO"]).items():
                distances = theory.total_variation(policy, oracle).mean(1)
                rows.append({"method": method, "N": sample_size} | estimate_mean("TV", distances))
        table = pd.DataFrame(rows)
        summary_rows = []
        for method, method_rows in table.groupby("method", sort=False):
            exponents = {
                f"slope up to N = {max_size}": fit_power_law_exponent(
                    method_rows[method_rows["N"] <= max_size]
                )
                for max_size in (PAPER_MAX_SAMPLE_SIZE, max(SAMPLE_SIZES))
            }
            summary_rows.append({"method": method} | exponents)
        caption = (
            "Each state has N comparisons, divided equally among all pairs of actions, and no label is "
            "flipped. All actions then have the same κ, so Robust DPO equals ridge DPO. The table has the "
            "slope of log TV against log N, for which the theory predicts −1/2."
        )
        summary = format_cells(pd.DataFrame(summary_rows))
        return ExperimentResult("Sample complexity", caption, table, summary)

    def measure_coverage(self) -> ExperimentResult:
        generator = np.random.default_rng(1)
        shape = (self.seed_count, _PROBLEMS_PER_SEED, ACTIONS)
        uniform_rewards = generator.uniform(-1, 1, shape)
        extreme_rewards = generator.permuted(np.broadcast_to([-1.0, -1, 0, 1, 1], shape), axis=-1)
        # Each case is (rewards, reward bound, flip rate).
        cases = {
            "uniform in ±1": (uniform_rewards, 1.0, 0.0),
            "at ±1": (extreme_rewards, 1.0, 0.0),
            "uniform in ±2.5": (2.5 * uniform_rewards, 2.5, 0.0),
            "uniform in ±1, 10% flips": (uniform_rewards, 1.0, 0.1),
        }
        graphs = {"complete": _COMPLETE_GRAPH, "path": _PATH_GRAPH}
        rows = []
        for case_name, graph_name, sample_size in product(cases, graphs, (40, 400, 40_000)):
            rewards, bound, flip_rate = cases[case_name]
            counts = _distribute_comparisons(graphs[graph_name], sample_size)
            wins = sample_bradley_terry_wins(generator, rewards, counts, flip_rate)
            centered_rewards = torch.from_numpy(rewards - rewards.mean(-1, keepdims=True))
            radii = {kind: Radius(kind, bound=bound) for kind in ("calibrated", "certified", "paper")}
            radii |= {"paper, ρ = 21.6": EQ_8_RADIUS, "paper, ρ = 4": replace(EQ_8_RADIUS, rho=4)}
            for radius_name, radius in radii.items():
                fit = theory.robust_policy(wins, radius=radius)
                coverage = (fit.reward - fit.kappa <= centered_rewards).all(-1).double().mean(1)
                rows.append(
                    {"rewards": case_name, "graph": graph_name, "N": sample_size, "radius": radius_name}
                    | estimate_mean("coverage", coverage)
                    | {"mean κ": fit.kappa.mean().item()}
                )
        table = pd.DataFrame(rows)
        caption = (
            "Coverage is the fraction of random five-action problems in which r̂ − κ is at most the true "
            "reward for every action. The target is 0.95. Each problem has N comparisons, either of all "
            "pairs of actions (a complete graph) or of consecutive ones (a path). Each column is one formula "
            "for κ, and the κ values that the paper reports imply a ρ near 4. The formulas assume that no "
            "reward exceeds the stated range. Centering can move a reward outside that range, and the "
            "certified and paper formulas then fail to cover it at large N."
        )
        summary = _format_pivot_table(
            table, index=["rewards", "graph", "N"], columns="radius", values="coverage"
        )
        return ExperimentResult("Coverage", caption, table, summary)

    def sweep_risky_rewards(self) -> ExperimentResult:
        rows = []
        for risky_reward in sorted({-1.5, -1.0, -0.5, 0.0, 0.5, 1.5, self.environment.risky_reward}):
            environment = replace(self.environment, risky_reward=risky_reward)
            policies = fit_policies(self._sample_wins(environment), self.beta, list(METHODS))
            dpo_return = self._compute_test_metrics(environment, policies.pop("DPO"))["return"]
            for method, policy in policies.items():
                gain = self._compute_test_metrics(environment, policy)["return"] - dpo_return
                rows.append({"risky reward": risky_reward, "method": method} | estimate_mean("gain", gain))
        table = pd.DataFrame(rows)
        caption = (
            "The risky action is rarely compared, so Robust DPO avoids it. This experiment varies its true "
            "reward. Each value is a method's return minus DPO's, so a positive value is a gain."
        )
        summary = _format_pivot_table(table, index=["risky reward"], columns="method", values="gain")
        return ExperimentResult("The effect of the risky action's reward", caption, table, summary)

    def compare_regimes(self) -> ExperimentResult:
        generator = np.random.default_rng(2)
        rewards = generator.uniform(-1, 1, (self.seed_count, _PROBLEMS_PER_SEED, ACTIONS))
        true_rewards = torch.from_numpy(rewards)
        oracle = theory.closed_form_policy(true_rewards, self.beta)
        optimal_value = theory.regularized_value(oracle, true_rewards, self.beta)
        # An action is sampled in proportion to exp(tilt × reward).
        tilts = {
            "good actions compared most": 2,
            "all compared equally": 0,
            "good actions compared least": -2,
        }
        rows = []
        for (regime, tilt), sample_size in product(tilts.items(), (10, 30, 100, 300, 1000)):
            action_weights = np.exp(tilt * rewards)
            edge_weights = action_weights[..., None] * action_weights[..., None, :] * _COMPLETE_GRAPH
            edge_weights = edge_weights.reshape(self.seed_count, _PROBLEMS_PER_SEED, -1)
            counts = generator.multinomial(sample_size, edge_weights / edge_weights.sum(-1, keepdims=True))
            wins = sample_bradley_terry_wins(generator, rewards, counts.reshape(*rewards.shape, ACTIONS))
            for method, policy in fit_policies(wins, self.beta, MAIN_METHODS).items():
                regret = (optimal_value - theory.regularized_value(policy, true_rewards, self.beta)).mean(1)
                rows.append(
                    {"regime": regime, "N": sample_size, "method": method} | estimate_mean("regret", regret)
                )
        table = pd.DataFrame(rows)
        caption = (
            "Each random problem has five actions, with rewards r that are uniform in ±1, and N comparisons. "
            "The three regimes select an action for comparison in proportion to exp(2r), 1 and exp(−2r). A "
            "policy's value is its expected reward minus β times its KL divergence from the reference. Its "
            "regret is the oracle's value minus its own."
        )
        summary = _format_pivot_table(table, index=["regime", "N"], columns="method", values="regret")
        return ExperimentResult("The effect of which actions are compared", caption, table, summary)
