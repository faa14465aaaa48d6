"""From a tokenized data set to votes."""

from support.training import tokenize_dataset

from rdpo_lightning import Columns
from rdpo_lightning.uncertainty.label_model import votes as votes_module
from rdpo_lightning.uncertainty.label_model.votes import Comparisons, Votes


def read_votes(policy, rows, **options):
    return Votes.build(Comparisons.from_split(tokenize_dataset(policy, rows, **options).split))


def make_vote(first, second, winner, rater):
    return {"prompt": "Say", "response_a": first, "response_b": second, "winner": winner, "rater": rater}


def test_pairs_of_one_row_and_duplicates_share_cluster_and_connected_pairs_share_group(policy):
    rankings = [[" a", " cat", " dog"], [" red", " blue"], [" blue", " red"], [" red", " far"]]
    rows = [{"prompt": "Say", "responses": responses} for responses in rankings]
    votes = read_votes(policy, rows, columns=Columns(responses="responses"))
    assert votes.pair_clusters.tolist() == [0, 0, 0, 1, 1, 2]
    assert votes.pair_groups.unique_consecutive(return_counts=True)[1].tolist() == [3, 3]


def test_tie_is_half_vote_each_way_with_implied_prediction(policy):
    rows = [make_vote(" a", " cat", "a", "x"), make_vote(" cat", " dog", "a", "y")] * 2
    rows += [make_vote(" a", " dog", "tie", "z"), make_vote(" a", " far", "tie", "z")]
    votes = read_votes(policy, rows)
    assert sorted(votes.counts.tolist()) == [0.5, 0.5, 1, 1]
    predictions = votes.convert_to_edges(votes.counts.new_tensor([1, 2, 1, 2]))
    assert predictions.abs().sort().values.round(decimals=6).tolist() == [1, 2, 3]


def test_oversized_component_is_held_out_by_pair(policy, monkeypatch):
    rows = [
        make_vote(" a", " cat", "a", "x"),
        make_vote(" cat", " dog", "a", "y"),
        make_vote(" dog", " a", "a", "z"),
    ]
    assert len(read_votes(policy, rows).edge_nodes.unique()) == 3
    monkeypatch.setattr(votes_module, "MAX_DENSE_NODES", 2)
    votes = read_votes(policy, rows)
    assert len(votes.edge_nodes.unique()) == 6
    assert len(votes.pair_groups.unique()) == 3
