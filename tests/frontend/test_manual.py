import re
from pathlib import Path

import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = [
    example
    for page in ("python", "embeddings", "lora", "reinforcement-learning")
    for example in re.findall(
        r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S
    )
]


@pytest.mark.parametrize("example", EXAMPLES, ids=len)
def test_the_examples_run(example, smol_model, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_adapter("adapters/sql", llama_modules(TINY_LLAMA))
    exec(example.replace(smol_model, tiny_model), {})
    assert capsys.readouterr().out.strip()
