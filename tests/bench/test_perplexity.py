import json
import math

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tokenmill import LLM, SamplingParams
from tokenmill.bench.perplexity import cut_windows
from tokenmill.cli.main import main

TEXT = "".join(f"Line {n} is incomprehensibly {'long ' * n}\n" for n in range(20))


@pytest.fixture(scope="module")
def tokenizer(tiny_model: str) -> Tokenizer:
    return Tokenizer.from_file(f"{tiny_model}/tokenizer.json")


def test_windows_lie_end_to_end(tokenizer: Tokenizer) -> None:
    ids = tokenizer.encode(TEXT).ids
    windows = list(cut_windows(tokenizer, TEXT, 50, None))
    assert [token for window in windows for token in window] == ids[: len(ids) // 50 * 50]
    assert list(cut_windows(tokenizer, TEXT, 5000, None)) == [ids]
    assert list(cut_windows(tokenizer, "a", 50, None)) == []


@pytest.mark.parametrize("size", [2, 3, 40])
def test_strided_windows_start_at_characters(tokenizer: Tokenizer, size: int) -> None:
    expected = [tokenizer.encode(TEXT[start:]).ids[:size] for start in range(0, len(TEXT), 101)]
    windows = list(cut_windows(tokenizer, TEXT, size, 101))
    assert windows == [window for window in expected if len(window) == size]


@pytest.mark.parametrize("stride", [None, 300])
def test_each_window_starts_with_bos(tokenizer: Tokenizer, stride: int | None) -> None:
    with_bos = Tokenizer.from_str(tokenizer.to_str())
    with_bos.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    plain = cut_windows(tokenizer, TEXT, 19, stride)
    assert list(cut_windows(with_bos, TEXT, 20, stride)) == [[1, *window] for window in plain]


def test_the_command_agrees_with_forcing_one_token_at_a_time(tiny_model, tokenizer, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    flags = f"--data {tmp_path}/text --window 6 --limit 2 --output-json {tmp_path}/out"
    main(["eval", "perplexity", tiny_model, *flags.split()])
    report = json.loads((tmp_path / "out").read_text())

    ids = tokenizer.encode(TEXT).ids
    positions = [position for position in range(12) if position % 6]
    with LLM(tiny_model) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": ids[p // 6 * 6 : p]} for p in positions],
            [SamplingParams(max_tokens=1, logprobs=0, logit_bias={ids[p]: 100}) for p in positions],
            use_tqdm=False,
        )
    total = sum(output.outputs[0].cumulative_logprob for output in outputs)
    assert report["scored_tokens"] == 10
    assert report["perplexity"] == pytest.approx(math.exp(-total / 10), rel=1e-6)
