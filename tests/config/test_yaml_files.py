import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.config.schema import options_of
from ipu_lm.config.yaml_files import MOST_BYTES
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.squad.settings import SquadSettings

PRESETS = "phased:\n  base: {training: {epochs: 2}}\n"


def read(folder, text):
    path = folder / "mine.yml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return find_task("squad").settings(str(path), {})


def laughs(first, repeat):
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{n}: &a{n} {repeat(', '.join([f'*a{n - 1}'] * 10))}" for n in range(1, 12)]
    return "\n".join(lines) + "\n"


REFUSED = {
    "lists": (laughs("lol", "[{}]".format), "line 7: invalid YAML: its aliases expand"),
    "unused": (PRESETS + laughs("[]", "[{}]".format), "its aliases expand"),
    "merges": (PRESETS + laughs("{a: 1}", "{{<<: [{}]}}".format), "its aliases expand"),
    "long text": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "its aliases expand"),
    "nesting": ("a: " + "[" * 5000, "nested more than 32 deep"),
    "nesting by alias": (
        "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
        "nested more than 32 deep",
    ),
    "size": (PRESETS + "#" * MOST_BYTES, "at most 256 KiB"),
    "title": ("My settings\n\ntraining:\n  epochs: 2\n", "line 1 is not `key: value`"),
    "equals": ("# Mine\nepochs=2\nseed: 1\n", "line 2 is not `key: value`"),
    "pasted": ("model:\n  layers:\xa02\n  heads: 2", "line 2 has a non-breaking space"),
    "empty": ("# Nothing yet\n", "but it has none"),
    "tabs": ("training:\n\tepochs: 2", "indent with spaces"),
    "encoding": ("load: café\nseed: 1".encode("cp1252"), "not UTF-8"),
    "two documents": ("seed: 1\n---\nseed: 2", "expected a single document"),
    "two cases": ("seed: 1\nSeed: 2", "seed is set twice"),
    "escape": ('load: "~\\0"', "line 1: invalid YAML: an escape"),
    "large escape": ('load: "\\UFFFFFFFF"', "invalid YAML"),
    "tag": ("seed: !!timestamp x", "line 1: invalid YAML"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"mine\.yml.*{re.escape(message)}"):
        read(tmp_path, text)


def test_keys_in_any_case_and_values_as_typed(tmp_path):
    text = "Training:\n  EPOCHS: 010\n  steps: 1_000\nOptimizer:\noutput_dir: 1.10\nload: no\n"
    found = read(tmp_path, text)
    assert (found.training.epochs, found.training.steps) == (10, 1000)
    assert (found.output.output_dir, found.training.load) == ("1.10", "no")


WORDS = st.sampled_from([*options_of(SquadSettings), "phased", "base", "model", "execution", "<<"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS
TREES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3)
)
SYNTAX = [*"\n\n\t[]{},:-?|>'\"#%~\\", ": ", ": ", "  ", "&a ", "*a", "---", "!!int ", "!!set "]
FILES = st.one_of(
    st.dictionaries(WORDS, TREES, max_size=3).map(yaml.safe_dump),
    TREES.map(lambda tree: yaml.safe_dump({"phased": {"base": tree}})),
    st.lists(st.sampled_from(SYNTAX) | WORDS | st.text(max_size=2), max_size=16).map("".join),
    st.binary(max_size=20),
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(FILES)
def test_any_file_gives_settings_or_one_located_line(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    try:
        assert isinstance(read(folder, text), SquadSettings)
    except UserError as error:
        (line,) = str(error).splitlines()
        assert line.startswith(str(folder / "mine.yml"))
