"""Invariants of the assignment of examples to steps, ranks and micro-batches."""

import math

import numpy as np
import pytest
import torch

from rdpo_lightning.data.loaders import (
    EvaluationLoader,
    TrainLoader,
    batch_distinct_completions,
    batch_examples,
)
from rdpo_lightning.data.sampler import TokenBudget, TrainBatchSampler
from rdpo_lightning.data.split import COMPLETION_DTYPE, Split, build_example_dtype
from rdpo_lightning.distributed.device import DeviceContext


def make_random_split(generator):
    """Return pairs over 20 prompts of 9 tokens, in which a completion's length determines its content."""
    examples = np.zeros(generator.integers(1, 60), build_example_dtype(2))
    completions = np.zeros((len(examples), 2), COMPLETION_DTYPE)
    examples["prompt_id"] = generator.integers(20, size=len(examples))
    examples["completions"] = np.arange(completions.size).reshape(-1, 2)
    completions["prompt_hash"] = completions["prompt_start"] = examples["prompt_id"][:, None]
    completions["prompt_length"] = 9
    completions["length"] = completions["hash"] = [generator.permutation(5)[:2] * 8 + 1 for _ in examples]
    return Split(examples, completions.flatten(), np.arange(40, dtype=np.int32))


def make_random_case(seed):
    """Return a split, a batch size, a token budget and a world size."""
    generator = np.random.default_rng(seed)
    return make_random_split(generator), *(int(generator.integers(1, limit)) for limit in (20, 300, 4))


def count_packed_tokens(completions):
    """Count the tokens of `COMPLETION_DTYPE` records, with each distinct prompt and completion once."""
    prompts = set(completions[["prompt_hash", "prompt_length"]].tolist())
    distinct_completions = set(completions[["prompt_hash", "length"]].tolist())
    return sum(length for _, length in [*prompts, *distinct_completions])


def check_partition(batches_by_rank, expected_indices):
    """Assert that the ranks have equally many batches, which hold each expected index once."""
    assert len(set(map(len, batches_by_rank))) == 1
    actual_indices = [index for batches in batches_by_rank for indices in batches for index in indices]
    assert sorted(actual_indices) == sorted(expected_indices)


def check_token_budget(split, batches_by_rank, table_indices, max_tokens):
    """Assert that each batch of several items fits. `table_indices` maps an item to its completions."""
    for batches in batches_by_rank:
        for indices in batches:
            completions = split.completions[table_indices[indices].flatten()]
            assert len(indices) <= 1 or count_packed_tokens(completions) <= max_tokens


def list_batch_indices(loader):
    return [batch.indices.tolist() for batch in loader]


def list_step_indices(batches):
    return [batch.global_batch.indices.tolist() for batch in batches if batch.index_in_step == 0]


@pytest.mark.parametrize("seed", range(25))
def test_epoch_covers_each_pair_once_within_token_budget(seed):
    split, batch_size, max_tokens, world_size = make_random_case(seed)
    steps_per_epoch = math.ceil(len(split) / batch_size)

    def build_sampler(max_tokens, rank, world_size):
        budget = TokenBudget(max_tokens, max_tokens)
        return TrainBatchSampler(
            split, batch_size, budget, seed, steps_per_epoch, 2 * steps_per_epoch, rank, world_size
        )

    def load_epoch(sampler, epoch):
        loader = TrainLoader(sampler, lambda: epoch * steps_per_epoch)
        batches = list(loader)
        assert len(batches) == len(loader)
        return batches

    samplers = [build_sampler(max_tokens, rank, world_size) for rank in range(world_size)]
    for epoch in range(2):
        epochs_by_rank = [load_epoch(sampler, epoch) for sampler in samplers]
        batches_by_rank = list(map(list_batch_indices, epochs_by_rank))
        check_partition(batches_by_rank, range(len(split)))
        check_token_budget(split, batches_by_rank, split.examples["completions"], max_tokens)

        steps = list_step_indices(load_epoch(build_sampler(10**6, 0, 1), epoch))
        assert all(list_step_indices(batches) == steps for batches in epochs_by_rank)
        for step_indices in steps:
            probes_by_rank = [sampler.split_without_sharing(step_indices) for sampler in samplers]
            check_partition(probes_by_rank, step_indices)
            for indices in (indices for probes in probes_by_rank for indices in probes):
                token_count = 9 * len(indices) + split.get_completion_field("length")[indices].sum()
                assert len(indices) <= 1 or token_count <= max_tokens


@pytest.mark.parametrize("seed", range(25))
def test_evaluation_covers_each_pair_and_distinct_completion_once_within_token_budget(seed):
    split, _, max_tokens, world_size = make_random_case(seed)
    budget = TokenBudget(max_tokens, max_tokens)
    contexts = [
        DeviceContext(torch.device("cpu"), rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    for batches, table_indices in [
        (batch_examples(split, budget), split.examples["completions"]),
        (batch_distinct_completions(split, budget), split.distinct_completions.table_indices),
    ]:
        loaders = [EvaluationLoader(batches, lambda indices: None, context) for context in contexts]
        batches_by_rank = list(map(list_batch_indices, loaders))
        check_partition(batches_by_rank, range(len(table_indices)))
        check_token_budget(split, batches_by_rank, table_indices, max_tokens)
