"""One prompt is recognized in every file format."""

import pytest
from support.training import tokenize_dataset

from rdpo_lightning import SFTModule
from rdpo_lightning.data.trained_prompts import hash_text


def make_messages(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]


ROW_BUILDERS = {
    "text": lambda question: {"prompt": question, "chosen": "yes", "rejected": "no"},
    "whitespace": lambda question: {"prompt": f"\n {question} ", "chosen": "yes", "rejected": "no"},
    "messages": lambda question: {
        "chosen": make_messages(f"{question}\n", "yes"),
        "rejected": make_messages(f"{question}\n", "no"),
    },
    "transcript": lambda question: {
        "chosen": f"\n\nHuman: {question}\n\nAssistant: yes",
        "rejected": f"\n\nHuman: {question}\n\nAssistant: no",
    },
    "implicit": lambda question: {"chosen": f" {question} the cat", "rejected": f" {question} the dog"},
    "other implicit": lambda question: {
        "chosen": f"{question} a red cat",
        "rejected": f"{question} a red dog",
    },
}


@pytest.mark.parametrize("trained_format", ROW_BUILDERS)
def test_prompt_is_recognized_in_every_format(policy, trained_format):
    def tokenize(format_name, indices):
        return tokenize_dataset(policy, [ROW_BUILDERS[format_name](f"Is {index} red?") for index in indices])

    trained = tokenize(trained_format, range(4))
    record = trained.collect_prompts(trained.split)
    for format_name in ROW_BUILDERS:
        tested = tokenize(format_name, range(2, 6))
        assert tested.find_trained_examples(tested.split, record).tolist() == [True, True, False, False]


def test_later_turns_of_trained_conversation_are_recorded(policy):
    trained = tokenize_dataset(SFTModule(policy), [{"messages": make_messages("cat", "yes", "dog", "no")}])
    rows = [
        {"prompt": make_messages(*contents), "chosen": "river", "rejected": "hill"}
        for contents in (["cat"], ["cat", "yes", "dog"], ["cat", "yes", "red"], ["dog"])
    ]
    record, tested = trained.collect_prompts(trained.split), tokenize_dataset(policy, rows)
    assert tested.find_trained_examples(tested.split, record).tolist() == [True, True, False, False]


def test_stored_hash_does_not_change():
    assert hash_text(" Is it safe?\n") == 2882494225155433372
