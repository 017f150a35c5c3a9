"""The prompt of a reranker that reads a query and a document through its chat template."""

from collections.abc import Collection

from tokenmill.config.args import EngineArgs
from tokenmill.config.json import Json
from tokenmill.config.sections import ModelConfig, PairTemplate
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.frontend.chat.escapes import escaped
from tokenmill.frontend.defaults import chat_settings
from tokenmill.frontend.text.tokenizer import Tokenizer

_PROBES = "TOKENMILL_QUERY", "TOKENMILL_DOCUMENT"


class PairPrompt:
    def __init__(
        self, tokenizer: Tokenizer, template: PairTemplate, system: str, args: EngineArgs
    ) -> None:
        """Raises `ConfigError` unless both texts reach the prompt."""
        self._tokenizer, self._structured, self._system = tokenizer, template.structured, system
        defaults, escapes = chat_settings(args)
        self._variables = {**tokenizer.special_tokens_map, **template.variables, **defaults}
        try:
            frame = self._render(*_PROBES)
        except InvalidRequestError as error:
            raise ConfigError(f"{args.model}: {error}") from None
        if not all(probe in frame for probe in _PROBES):
            raise ConfigError(
                f"{args.model} scores through a chat template that shows the messages with the "
                "roles 'query' and 'document'; give such a one as chat_template"
            )
        special = tokenizer.convert_ids_to_tokens(tokenizer.all_special_ids)
        self._turn_tokens: Collection[str] = [t for t in special if escapes and t and t in frame]

    def encode(self, query: str, document: str) -> list[int]:
        texts = (escaped(text, self._turn_tokens) for text in (query, document))
        return self._tokenizer.encode(self._render(*texts), add_special_tokens=False)

    def _render(self, query: str, document: str) -> str:
        from tokenmill.frontend.chat.template import render  # Jinja is slow to import.

        if (source := self._tokenizer.chat_template) is None:
            return ""
        turns = {"system": self._system} if self._system else {}
        turns |= {"query": query, "document": document}
        messages = [{"role": role, "content": self._content(text)} for role, text in turns.items()]
        return render(source, {**self._variables, "messages": messages})

    def _content(self, text: str) -> Json:
        return [{"type": "text", "text": text}] if self._structured else text


def pair_prompt(model: ModelConfig, tokenizer: Tokenizer, args: EngineArgs) -> PairPrompt | None:
    """A cross-encoder has one if its files say so or, as in vLLM, if it is given a template."""
    if model.task != "score" or (pooling := model.pooling) is None:
        return None
    if pooling.pair_template is None and args.chat_template is None:
        return None
    return PairPrompt(tokenizer, pooling.pair_template or PairTemplate(), pooling.prompt, args)
