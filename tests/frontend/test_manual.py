import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGE, re.S), ids=len)
def test_the_examples_run(example, smol_model, tiny_model, capsys):
    assert smol_model in example
    exec(example.replace(smol_model, tiny_model), {})
    assert capsys.readouterr().out.strip()
