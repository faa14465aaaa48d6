"""The manual and the parser have the same `--model` and `--data` options."""

import re
from pathlib import Path

import pytest

import rdpo_lightning as rdpo
from rdpo_lightning.objectives import OBJECTIVES
from rdpo_lightning.parsing.option_tree import list_class_options
from rdpo_lightning.uncertainty.registry import ESTIMATORS

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
MAIN_CLASSES = {"model": rdpo.PreferenceModule, "data": rdpo.PreferenceDataModule}
# The other classes that an option can select.
CLASSES = {
    "model": [rdpo.TabularModule, rdpo.RobustGenerator],
    "data": [rdpo.SHPDataModule, rdpo.IMDBDataModule, rdpo.GridworldDataModule],
    "model.objective": OBJECTIVES.values(),
    "model.uncertainty": ESTIMATORS.values(),
}
# Options whose nested names are free, or depend on a class that the user writes or selects.
OPEN_PREFIX = re.compile(r"_kwargs\.|_pattern\.|\.uncertainty\.source\.")
CUSTOM_CLASS = re.compile(r"^class \w+\(", re.MULTILINE)


def collect_keys(component_class, key):
    keys = set()
    for option in list_class_options(component_class, key).values():
        keys.add(option.key)
        if option.default_class and option.key not in (*CLASSES, "model.uncertainty.source"):
            keys |= collect_keys(option.default_class, option.key)
    return keys


@pytest.fixture(scope="module")
def keys():
    pairs = [*MAIN_CLASSES.items(), *((key, cls) for key, classes in CLASSES.items() for cls in classes)]
    return set().union(*(collect_keys(component_class, key) for key, component_class in pairs))


@pytest.mark.parametrize("key", MAIN_CLASSES)
def test_options_page_has_row_for_each_main_option(key):
    rows = re.findall(rf"^\| `--({key}\.\w+)` \|", PAGES[ROOT / "docs/options.md"], re.MULTILINE)
    assert set(rows) == set(list_class_options(MAIN_CLASSES[key], key))


def test_manual_names_every_option(keys):
    def is_documented(key):
        """A page may name a nested option by its last component, if it also names the option's parent."""
        *_, parent, name = key.split(".")
        pattern = re.compile(rf"`(?:[-\w.]*\.)?{name}[` ]")
        return any(f"--{key}" in text or (parent in text and pattern.search(text)) for text in PAGES.values())

    assert sorted(key for key in keys if not is_documented(key)) == []


def test_every_option_in_manual_exists(keys):
    unknown = [
        f"{path.name}: --{key}"
        for path, text in PAGES.items()
        for key in re.findall(r"--((?:model|data)(?:\.[a-z]\w*)+)", text)
        if key.removesuffix(".help") not in keys | MAIN_CLASSES.keys()
        and not OPEN_PREFIX.search(key)
        and not (CUSTOM_CLASS.search(text) and key.startswith(("model.objective.", "model.uncertainty.")))
    ]
    assert unknown == []
