"""A model in this process, for `chat` and `complete`."""

import asyncio
from contextlib import aclosing

from tokenmill.cli.speaker import Question, Show
from tokenmill.config.args import EngineArgs
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.chat.parsers.events import Content, Reasoning
from tokenmill.frontend.chat.parsers.reply import ReplyParser
from tokenmill.frontend.chat.plan import ReplyFormat
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.sampling_params import RequestOutputKind


class LocalModel:
    def __init__(self, args: EngineArgs) -> None:
        self._llm = AsyncLLM.from_engine_args(args)
        self._plan = ReplyFormat(self._llm.checkpoint).plan(())

    def reply(self, question: Question, show: Show) -> int:
        prompt, max_tokens = question.prompt, question.max_tokens
        params = self._llm.get_default_sampling_params()
        params.output_kind = RequestOutputKind.DELTA
        params.max_tokens = self._llm.default_max_tokens if max_tokens is None else max_tokens
        if question.temperature is not None:
            params.temperature = question.temperature

        async def stream() -> int:
            if isinstance(prompt, str):
                request, parser = await self._llm.prepare(prompt, params), ReplyParser()
            else:
                markers = self._plan.marker_token_ids
                request = await self._llm.prepare(
                    ChatPrompt(prompt), params, shown_token_ids=markers
                )
                parser = self._plan.parser(request.prompt_token_ids)
            count = 0
            async with aclosing(self._llm.stream(request)) as outputs:
                async for output in outputs:
                    for choice in output.outputs:
                        count += len(choice.token_ids)
                        for event in parser.feed(choice.text, last=choice.finished()):
                            if isinstance(event, Content | Reasoning):
                                show(event.text, isinstance(event, Reasoning))
            return count

        return asyncio.run(stream())

    def close(self) -> None:
        self._llm.close()
