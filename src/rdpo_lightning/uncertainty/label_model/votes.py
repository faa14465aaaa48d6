"""A split's labels as votes on the edges of its comparison graph."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy from scipy.sparse import coo_array, csgraph, linalg

from ...data.graphs import MAX_DENSE_NODES
from ...data.split import Split

# Independent labels contradict each other in at least this fraction of the components where they could.
_MIN_CONTRADICTION_FRACTION = 0.05
# The votes on one edge are scaled down to this total, above which parallel updates oscillate.
MAX_VOTES_PER_EDGE = 50


@dataclass(frozen=True)
class Comparisons:
    """The labels that the model reads: the pairs, followed by any ties.

    Attributes:
        nodes: [comparisons, 2] an ID for the chosen and the rejected completion, unique to the prompt.
        counts: [comparisons, 2] the votes for each. A tie is half a vote for both.
        rows: [comparisons] the source row.
        raters: [comparisons] an index, or −1 if unknown.
        is_ranked: [comparisons] whether the row has other pairs, which repeat the same judgement.
    """

    nodes: NDArray
    counts: NDArray
    rows: NDArray
    raters: NDArray
    is_reviewed: NDArray
    is_ranked: NDArray
    pair_count: int

    @classmethod
    def from_split(cls, split: Split) -> Self:
        examples = np.concatenate([split.examples, split.ties])
        prompt_ids = np.repeat(examples["prompt_id"], 2)
        hashes = split.completions["untruncated_hash"][examples["completions"]].flatten()
        counts = examples["votes"].astype(np.float64)
        counts[len(split) :] = np.maximum(counts[len(split) :].sum(1, keepdims=True), 1) / 2
        counts[: len(split)][split.examples["reviewed"] | ~counts[: len(split)].any(1)] = (1, 0)
        return cls(
            _assign_ids(prompt_ids, hashes).reshape(-1, 2),
            counts,
            examples["row"],
            examples["rater"],
            examples["reviewed"] & (np.arange(len(examples)) < len(split)),
            examples["is_ranked"],
            len(split),
        )


@dataclass(frozen=True)
class Votes:
    """Equal votes, merged. An edge's sign is +1 for a vote for its first node, and −1 for its second.

    Attributes:
        edge_nodes: [edges, 2] consecutive IDs from 0.
        edges: [votes] indices into `edge_nodes`.
        signs: [votes].
        counts: [votes] the number of votes that were merged.
        raters: [votes] an index, or −1 if unknown.
        is_reviewed: [votes] whether the vote is certain.
        pair_edges: [pairs] each pair's edge.
        pair_signs: [pairs] the sign of each pair's label.
        is_pair_reviewed: [pairs].
        pair_groups: [pairs] IDs that are equal for pairs that are connected through shared completions.
        edge_clusters: [edges] IDs that are equal for the edges of one row.
    """

    edge_nodes: Tensor
    edges: Tensor
    signs: Tensor
    counts: Tensor
    raters: Tensor
    is_reviewed: Tensor
    pair_edges: Tensor
    pair_signs: Tensor
    is_pair_reviewed: Tensor
    pair_groups: Tensor
    edge_clusters: Tensor

    @classmethod
    def build(cls, comparisons: Comparisons) -> Self:
        pair_count, nodes = comparisons.pair_count, comparisons.nodes
        components = find_components(nodes[:pair_count], nodes.max() + 1)
        is_oversized = np.bincount(components)[components[nodes[:, 0]]] > MAX_DENSE_NODES
        are_independent = _are_independent(comparisons, components)
        # An edge with nodes of its own is no evidence about the other edges.
        is_detached = comparisons.is_ranked | is_oversized | (not are_independent)
        partners = np.where(is_detached[:, None], nodes[:, ::-1], -1)
        groups = _assign_ids(components[nodes[:, 0]], *np.where(is_oversized, np.sort(nodes).T, -1))
        nodes = _assign_ids(nodes.flatten(), partners.flatten()).reshape(-1, 2)

        # The difference of a tie's predictions is known only if pairs connect its completions.
        components = find_components(nodes[:pair_count], nodes.max() + 1)[nodes]
        kept = np.flatnonzero((components[:, 0] == components[:, 1]) & (nodes[:, 0] != nodes[:, 1]))
        nodes = _assign_ids(nodes[kept].flatten()).reshape(-1, 2)
        edges, signs = _assign_ids(*np.sort(nodes).T), np.where(nodes[:, 0] < nodes[:, 1], 1, -1)
        _, first_indices = np.unique(edges, return_index=True)

        indices, sides = comparisons.counts[kept].nonzero()
        sources = kept[indices]
        counts, raters = comparisons.counts[sources, sides], comparisons.raters[sources]
        fields = edges[indices], signs[indices] * (1 - 2 * sides), raters, comparisons.is_reviewed[sources]
        vote_ids = _assign_ids(*fields, sources >= pair_count)
        _, first_votes = np.unique(vote_ids, return_index=True)
        vote_edges, vote_signs, vote_raters, is_reviewed = (field[first_votes] for field in fields)
        largest_counts = np.zeros(len(first_votes))
        np.maximum.at(largest_counts, vote_ids, counts)
        # One rater's repeated vote is a copy, not further evidence.
        are_summed = are_independent & (vote_raters < 0) & ~is_reviewed
        counts = np.where(are_summed, np.bincount(vote_ids, counts), largest_counts)
        counts *= np.minimum(MAX_VOTES_PER_EDGE / np.bincount(vote_edges, counts), 1)[vote_edges]

        arrays = [np.sort(nodes)[first_indices], vote_edges, vote_signs, counts, vote_raters.astype(np.int64)]
        arrays += [is_reviewed, edges[:pair_count], signs[:pair_count], comparisons.is_reviewed[:pair_count]]
        arrays += [_assign_ids(groups[:pair_count]), _assign_ids(comparisons.rows[kept[first_indices]])]
        return cls(*map(torch.from_numpy, arrays))

    @property
    def pair_clusters(self) -> Tensor:
        """[pairs] IDs that are equal for a row's pairs, and for repetitions of a pair."""
        return self.edge_clusters[self.pair_edges]

    def convert_to_edges(self, pair_predictions: Tensor) -> Tensor:
        """Map [pairs] reward differences to [edges]. An edge with only ties gets the implied one."""
        edge_count, node_count = len(self.edge_nodes), int(self.edge_nodes.max()) + 1
        predictions = torch.full((edge_count,), torch.nan, dtype=torch.float64)
        predictions[self.pair_edges] = pair_predictions * self.pair_signs
        is_known = ~predictions.isnan()
        if is_known.all():
            return predictions
        entries = np.repeat(np.arange(edge_count), 2), self.edge_nodes.flatten().numpy()
        incidence = coo_array((np.tile([1.0, -1.0], edge_count), entries), (edge_count, node_count)).tocsr()
        rewards, *_ = linalg.lsqr(incidence[is_known.numpy()], predictions[is_known].numpy())
        return predictions.where(is_known, torch.from_numpy(incidence @ rewards))


def find_components(edge_nodes: NDArray, node_count: int, connection: str = "weak") -> NDArray:
    """Return [nodes] component IDs of the directed graph with these [edges, 2] node indices."""
    graph = coo_array((np.ones(len(edge_nodes)), tuple(edge_nodes.T)), (node_count, node_count))
    return csgraph.connected_components(graph, connection=connection)[1].astype(np.int64)


def _assign_ids(*columns: NDArray) -> NDArray:
    """Return [items] consecutive IDs from 0, equal where all [items] columns are, in lexicographic order."""
    ids = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, indices = np.unique(column, return_inverse=True)
        _, ids = np.unique(ids * len(values) + indices, return_inverse=True)
    return ids


def _are_independent(comparisons: Comparisons, components: NDArray) -> bool:
    """Return whether the labels of a component are separate judgements, given [nodes] component IDs.

    Copies of a row, and pairs derived from one ranking, always agree, even when they are wrong. Separate
    judgements come from different raters, or sometimes form a cycle.
    """
    pair_count = comparisons.pair_count
    nodes, raters = comparisons.nodes[:pair_count], comparisons.raters[:pair_count]
    pair_components, node_counts = components[nodes[:, 0]], np.bincount(components)
    could_have_cycle = np.bincount(pair_components, minlength=len(node_counts)) >= node_counts
    if not could_have_cycle.any():
        return False

    def count_distinct(component_ids: NDArray, values: NDArray) -> NDArray:
        _, first_indices = np.unique(_assign_ids(component_ids, values), return_index=True)
        return np.bincount(component_ids[first_indices], minlength=len(node_counts))[could_have_cycle]

    strong_counts = count_distinct(components, find_components(nodes, len(components), "strong"))
    cycle_fraction = (strong_counts < node_counts[could_have_cycle]).mean()
    has_several_raters = count_distinct(pair_components, raters) > 1
    return bool(cycle_fraction >= _MIN_CONTRADICTION_FRACTION or has_several_raters.mean() > 0.5)
