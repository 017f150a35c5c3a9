"""`tokenmill run-batch`."""

import re
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags
from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions

_Words = Annotated[tuple[str, ...], Parameter(consume_multiple=1, show_default=False)]
_Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


def run_batch(
    engine: EngineFlags,
    *,
    input_file: Annotated[str, Parameter(alias="-i")],
    output_file: Annotated[str, Parameter(alias="-o")],
    served_model_name: _Words = (),
    lora_modules: _Words = (),
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
    max_body_bytes: int = ServerOptions.max_body_bytes,
    max_body_image_bytes: int = ServerOptions.max_body_image_bytes,
    auto_truncate: _Switch = False,
    retry_failed: _Switch = False,
    config: ConfigFlag = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. The same command resumes a killed run.

    Parameters
    ----------
    input_file
        One request on each line, with `custom_id`, `url` and `body`.
    output_file
        Gets one record for each request, in the same order.
    served_model_name
        Names for the model in requests. By default, the model argument.
    lora_modules
        Adapters that requests may name, each as `name=path`.
    tool_call_parser
        The model's format for tool calls. By default the chat template tells.
    reasoning_parser
        How the model marks its reasoning, or `none`. By default the chat template tells.
    max_body_bytes
        A line that is longer, apart from its images, gets an error record.
    max_body_image_bytes
        How much longer its images may make it.
    auto_truncate
        Cut an input to embed, score or rerank that is too long, in place of refusing it.
    retry_failed
        Drop the error records of an earlier run, and run their lines again. They may be mended.
    """
    from tokenmill.batch.run import run_batch_file

    for flag, name in (("--input-file", input_file), ("--output-file", output_file)):
        if re.match(r"\w+://", name) or name == "-":
            raise ConfigError(f"{flag} must be a path; for a pipe, use /dev/stdin or /dev/stdout")
    options = ServerOptions(
        served_model_name=served_model_name,
        lora_modules=lora_modules,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        max_body_bytes=max_body_bytes,
        max_body_image_bytes=max_body_image_bytes,
        auto_truncate=auto_truncate,
    )
    run_batch_file(engine, options, Path(input_file), Path(output_file), retry_failed)
