"""`tokenmill eval`."""

import itertools
from pathlib import Path

from cyclopts import App

from tokenmill import LLM
from tokenmill.bench import gsm8k, perplexity
from tokenmill.bench.files import DataError, read_text
from tokenmill.bench.report import Outputs
from tokenmill.bench.workload import require_at_least
from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags

app = App(name="eval", help="Measure a model's accuracy or perplexity.")


@app.command(name="gsm8k")
def run_gsm8k(
    engine: EngineFlags,
    *,
    data: Path,
    train_data: Path | None = None,
    num_shots: int = 5,
    limit: int | None = None,
    max_tokens: int = 256,
    apply_chat_template: bool = False,
    output_json: Path | None = None,
    config: ConfigFlag = None,
) -> None:
    """Accuracy on grade-school word problems, few-shot and greedy.

    Args:
        data: The test problems, as JSON Lines.
        train_data: Its first problems are the examples. By default, train*.jsonl beside the data.
        num_shots: Examples before each problem.
        limit: Take only this many problems from the start.
        max_tokens: The longest reply.
        apply_chat_template: Give the examples as turns of a chat.
        output_json: Also write the results, and every reply, to this file.
    """
    require_at_least(0, num_shots=num_shots)
    require_at_least(1, limit=limit, max_tokens=max_tokens)
    outputs = Outputs(output_json=output_json)
    problems = gsm8k.read_problems(data)
    examples = gsm8k.read_examples(train_data, data, num_shots)
    problems = [problem for problem in problems if problem not in examples][:limit]
    if not problems:
        raise DataError(f"every problem in {data} is one of the examples")
    with LLM(**vars(engine)) as llm:
        report = gsm8k.evaluate(llm, problems, examples, max_tokens, apply_chat_template)
    settings = {"data": data, "num_shots": num_shots, "max_tokens": max_tokens}
    outputs.write(report, vars(engine) | settings | {"apply_chat_template": apply_chat_template})


@app.command(name="perplexity")
def run_perplexity(
    engine: EngineFlags,
    *,
    data: Path,
    window: int = 512,
    stride_chars: int | None = None,
    limit: int | None = None,
    output_json: Path | None = None,
    config: ConfigFlag = None,
) -> None:
    """Perplexity on windows of a text.

    Args:
        data: A plain text file.
        window: Tokens in each window.
        stride_chars: Start a window every this many characters. By default they lie end to end.
        limit: Take only this many windows from the start.
        output_json: Also write the results to this file.
    """
    require_at_least(2, window=window)
    require_at_least(1, stride_chars=stride_chars, limit=limit)
    outputs = Outputs(output_json=output_json)
    text = read_text(data)
    with LLM(**vars(engine)) as llm:
        tokenizer = llm.get_tokenizer().backend_tokenizer
        every_window = perplexity.cut_windows(tokenizer, text, window, stride_chars)
        windows = list(itertools.islice(every_window, limit))
        if not windows:
            raise DataError(f"{data} is too short: perplexity needs two tokens or more")
        report = perplexity.evaluate(llm, windows)
    settings = {"data": data, "window": window, "stride_chars": stride_chars}
    outputs.write(report, vars(engine) | settings)
