"""What a data set looks like to a model, without loading its parameters."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from transformers import PreTrainedTokenizerBase

from ..errors import escape_control_characters
from .dataset import TokenizedDataset
from .graphs import ComparisonGraphs
from .mixed_dataset import MixedDataset
from .packing import Completion
from .split import Split

_MAX_GROUPS_SHOWN = 20
_MAX_CHARACTERS_SHOWN = 1500
_COMPLETION_NAMES = ("chosen", "rejected")
Summary = dict[str, Any]


def summarize_dataset(dataset: TokenizedDataset, tokenizer: PreTrainedTokenizerBase) -> Summary:
    """Return statistics and an example, ready for JSON."""
    split = dataset.split
    summary = {
        "layout": dataset.format_name,
        "templates": list(dict.fromkeys(part.formatting.template for part in dataset.parts)),
        "template_reason": "; ".join(
            dict.fromkeys(part.profile.describe(part.formatting) for part in dataset.parts)
        ),
        "unused_columns": dataset.unused_columns,
        "skipped_rows": dataset.skipped_rows,
        "rows": dataset.row_count,
        "pairs": len(split),
        "dropped": dataset.dropped,
    }
    if isinstance(dataset, MixedDataset):
        summary["sources"] = [
            {"source": name} | summarize_dataset(part, tokenizer)
            for name, part in dataset.parts_by_name.items()
        ]
    if not len(split):
        return summary
    lengths = {"prompt": split.get_completion_field("prompt_length")[:, 0]}
    lengths |= dict(zip(_COMPLETION_NAMES, split.get_completion_field("length").T, strict=False))
    group_sizes = np.bincount(split.examples["group"], minlength=len(dataset.group_names)).tolist()
    completions = split.get_example(0)
    example = {"row": int(split.examples["row"][0]), "prompt": tokenizer.decode(completions[0].prompt_ids)}
    for name, completion in zip(_COMPLETION_NAMES, completions, strict=False):
        example[name] = _mark_scored_tokens(completion, tokenizer)
    summary |= {
        "truncated": int(split.examples["truncated"].sum()),
        "lengths": {name: _summarize_lengths(values) for name, values in lengths.items()},
        "groups": {name: size for name, size in zip(dataset.group_names, group_sizes, strict=True) if name},
        "example": example,
    }
    return summary | _summarize_comparisons(split) if len(completions) == 2 else summary


def _summarize_comparisons(split: Split) -> Summary:
    graphs = ComparisonGraphs(split)
    duplicates, contradictions = graphs.count_repeats()
    chosen, rejected = split.get_completion_field("scored_length").T
    return {
        "duplicates": duplicates,
        "contradictions": contradictions,
        "longer_wins": float((np.sign(chosen - rejected).mean() + 1) / 2),
        "graphs": graphs.compute_statistics(),
    }


def _summarize_lengths(lengths: NDArray) -> dict[str, int]:
    return {
        "median": int(np.median(lengths)),
        "p95": int(np.quantile(lengths, 0.95)),
        "max": int(lengths.max()),
    }


def _mark_scored_tokens(completion: Completion, tokenizer: PreTrainedTokenizerBase) -> str:
    tokens = zip(completion.completion_mask.tolist(), completion.input_ids.tolist(), strict=True)
    text = ""
    for is_scored, run in groupby(tokens, key=lambda token: token[0]):
        decoded = tokenizer.decode([token_id for _, token_id in run])
        text += f"⟦{decoded}⟧" if is_scored else decoded
    return text


def format_summary(summary: Summary) -> str:
    fields = {
        "source": summary["source"],
        "format": summary["layout"],
        "template": summary["template_reason"],
        "unused columns": ", ".join(summary["unused_columns"]) or "none",
        "rows": summary["rows"],
        "pairs": summary["pairs"],
        "dropped": ", ".join(f"{count} ({reason})" for reason, count in summary["dropped"].items()) or 0,
    }
    fields |= {
        name: summary[name] for name in ("truncated", "duplicates", "contradictions") if name in summary
    }
    if "longer_wins" in summary:
        fields["longer completion wins"] = f"{summary['longer_wins']:.1%}"
    for name, lengths in summary.get("lengths", {}).items():
        fields[f"{name} tokens"] = "median {median}, 95% up to {p95}, longest {max}".format_map(lengths)
    for name, value in summary.get("graphs", {}).items():
        fields[name.replace("_", " ").replace("lambda2", "λ₂")] = value and round(value, 2)
    if groups := sorted(summary.get("groups", {}).items(), key=lambda group: -group[1]):
        fields["groups"] = ", ".join(f"{name} {size}" for name, size in groups[:_MAX_GROUPS_SHOWN])
        if len(groups) > _MAX_GROUPS_SHOWN:
            fields["groups"] += ", …"
    lines = [f"{name:<28}{value}" for name, value in fields.items()]
    if "sources" in summary:
        lines += [f"\n{format_summary(source)}" for source in summary["sources"]]
    elif example := summary.get("example"):
        lines.append(f"\nRow {example['row']} as the model sees it, with ⟦scored tokens⟧:")
        lines += [f"\n--- {name}\n{abbreviate(text)}" for name, text in example.items() if name != "row"]
    return escape_control_characters("\n".join(lines))


def abbreviate(text: str) -> str:
    half = _MAX_CHARACTERS_SHOWN // 2
    return text if len(text) <= 2 * half else f"{text[:half]} […] {text[-half:]}"
