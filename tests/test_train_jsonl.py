import re

from helpers import ROOT, run_python


def test_it_learns_from_json_lines_through_gpt2s_tokenizer():
    output = run_python(ROOT / "examples/train_jsonl.py", "--steps", 12)
    first, last = map(float, re.search(r"Loss: (\S+) at step 1, (\S+) at step 12", output).groups())
    assert last < first - 1.5
