"""A model in this process, for `chat` and `complete`."""

import asyncio
from contextlib import aclosing

from tokenmill.cli.client import ClientRequest, OnText
from tokenmill.config.args import EngineArgs
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.sampling_params import RequestOutputKind


class LocalModel:
    def __init__(self, args: EngineArgs) -> None:
        self._llm = AsyncLLM.from_engine_args(args)

    def reply(self, request: ClientRequest, show: OnText) -> int:
        prompt, max_tokens = request.prompt, request.max_tokens
        params = self._llm.get_default_sampling_params()
        params.output_kind = RequestOutputKind.DELTA
        params.max_tokens = self._llm.default_max_tokens if max_tokens is None else max_tokens
        for name, value in request.sampling.items():
            setattr(params, name, value)

        async def stream() -> int:
            count = 0
            given = prompt if isinstance(prompt, str) else ChatPrompt(prompt)
            async with aclosing(self._llm.generate(given, params)) as outputs:
                async for output in outputs:
                    for choice in output.outputs:
                        count += len(choice.token_ids)
                        if choice.reasoning:
                            show(choice.reasoning, True)
                        if text := choice.text if choice.content is None else choice.content:
                            show(text, False)
            return count

        return asyncio.run(stream())

    def close(self) -> None:
        self._llm.close()
