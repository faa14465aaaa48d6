"""The mapping from a data set's columns to their meanings."""

from dataclasses import asdict, dataclass
from typing import Any

from ..errors import require
from .values import normalize_label, normalize_name

# These options hold values of the `winner` column. All others hold column names.
_VALUE_OPTIONS = ("labels", "ties", "scale")


@dataclass
class Columns:
    """The columns of a data set. Any that are unset are recognized by name. A dot selects a key or an index.

    Args:
        prompt: This column holds the prompt, as text or messages. If there is none, or this is "", the prompt
            is what the completions share.
        input: These columns hold text to append to the prompt, each on a new line.
        system: This column holds the system message.
        history: This column holds earlier turns, as messages or as [prompt, completion] pairs.
        chosen: This column holds the better of two completions.
        rejected: This column holds the worse completion. Supervised fine-tuning does not need it.
        responses: Instead of `chosen` and `rejected`, name one column that holds a list of completions, or a
            column for each completion.
        scores: These columns hold scores, of which higher is better. As for `ranks`, `votes` and `kappa`,
            name one column that holds a list, or a column for each completion.
        ranks: These columns hold ranks, of which lower is better.
        winner: This column says which completion won.
        labels: These values of `winner` stand for the completions, in order. They are not needed if the
            values are letters, column names or the winning text.
        ties: These values of `winner` mean a tie.
        votes: These columns count the annotators who preferred each of two completions.
        weight: This column multiplies the pair's training loss.
        margin: This column is subtracted from the pair's margin in training.
        kappa: These columns hold each completion's uncertainty κ. Training adds κ⁺ − κ⁻ to the margin.
        group: This column holds a category, for `rdpo inspect` and for targeted corruption.
        scale: If `winner` is a grade, give its value when the first completion is clearly better and its
            value when the second is, such as [-3, 3]. The midpoint is a tie.
        tools: This column holds tool definitions for the chat template.
        chat_template_kwargs: This column holds an object of variables for the chat template.
        ignore: These columns are neither part of the prompt nor a verdict.
        rater: This column says who gave the label.
        id: This column holds the row's own identifier, which the audit's outputs repeat.
        reviewed: This column says whether the label has been verified. The audit treats such a label as
            certain.
        judge_scores: These columns hold a judge's or a reward model's scores, in the form of `scores`. They
            are evidence about the label, never set it, and may be blank.
    """

    prompt: str | None = None
    input: list[str] | str | None = None
    system: str | None = None
    history: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    responses: list[str] | str | None = None
    scores: list[str] | str | None = None
    ranks: list[str] | str | None = None
    winner: str | None = None
    labels: list[Any] | None = None
    ties: list[Any] | None = None
    votes: list[str] | str | None = None
    weight: str | None = None
    margin: str | None = None
    kappa: list[str] | str | None = None
    group: str | None = None
    scale: list[float] | None = None
    tools: str | None = None
    chat_template_kwargs: str | None = None
    ignore: list[str] | str | None = None
    rater: str | None = None
    id: str | None = None
    reviewed: str | None = None
    judge_scores: list[str] | str | None = None

    def __post_init__(self) -> None:
        require(
            self.chosen or not self.rejected,
            f"--data.columns needs both chosen and rejected, got only rejected={self.rejected!r}",
        )
        for first, second in [("chosen", "responses"), ("scores", "ranks"), ("labels", "scale")]:
            both = getattr(self, first) and getattr(self, second)
            require(not both, f"--data.columns takes {first} or {second}, not both")
        for option in _VALUE_OPTIONS:
            require(self.winner or not getattr(self, option), f"--data.columns.{option} needs winner")
        require(
            not self.scale or len(set(self.scale)) == len(self.scale) == 2,
            f"--data.columns.scale must be two different numbers, got {self.scale}",
        )
        values = [normalize_label(value) for value in [*(self.labels or []), *(self.ties or [])]]
        require(len(set(values)) == len(values), f"--data.columns.labels and ties must differ, got {values}")
        require(
            len(list_names(self.responses)) < 2 or self.has_verdict,
            "--data.columns.responses needs winner, scores, ranks or votes to say which is better",
        )

    @property
    def has_verdict(self) -> bool:
        return bool(self.winner or self.scores or self.ranks or self.votes)

    @property
    def completion_names(self) -> list[str]:
        """One name for each completion, or the name of one list column."""
        return list_names(self.chosen) + list_names(self.rejected) or list_names(self.responses)

    @property
    def metadata_names(self) -> list[str]:
        """The columns that describe a label and do not set it. Any row may lack them."""
        options = (self.rater, self.id, self.reviewed, self.judge_scores)
        return [name for option in options for name in list_names(option)]

    def get_options(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {
            name: value for name, value in asdict(self).items() if value or (name, value) == ("prompt", "")
        }

    def normalize(self) -> Columns:
        """Return a copy with names and labels in the form in which records are looked up."""
        options = self.get_options()
        for option, value in options.items():
            if option != "scale":
                convert = normalize_label if option in _VALUE_OPTIONS else normalize_name
                options[option] = list(map(convert, value)) if isinstance(value, list) else convert(value)
        return Columns(**options)

    def get_top_level_names(self) -> set[str]:
        """Return the names of the record fields that any option refers to, `ignore` included."""
        values = [value for option, value in self.get_options().items() if option not in _VALUE_OPTIONS]
        names = {name for value in values for name in list_names(value)}
        return names | {name.partition(".")[0] for name in names}


def list_names(value: list[str] | str | None) -> list[str]:
    if not value:
        return []
    return [value] if isinstance(value, str) else value
