"""Start-up, and the facts about a loaded model that `LLM` and `AsyncLLM` both offer."""

import abc
import contextlib
import dataclasses
import hashlib
import json
import reprlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self, TypeAlias

from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.pooler import read_pooler
from tokenmill.engine.interface import Engine
from tokenmill.engine.options import checkpoint_options
from tokenmill.engine.startup import head_start, start_model
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.defaults import chat_settings, sampling_defaults, with_chat_template
from tokenmill.frontend.generate.preparation import PreparedRequest, RequestPreparer
from tokenmill.frontend.live.lifecycle import Lifecycle
from tokenmill.frontend.pooling.pair_prompt import pair_prompt
from tokenmill.frontend.pooling.preparation import PoolingPreparer
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.frontend.usage import record_usage
from tokenmill.models.registry import image_processor, open_supported
from tokenmill.models.towers.images import ImageProcessor
from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.frontend.speech.preparation import Transcriber

Started: TypeAlias = tuple[Engine, ImageProcessor | None]
Starter: TypeAlias = Callable[[Checkpoint], Started]


class LoadedModel(abc.ABC):
    """The base of `LLM` and `AsyncLLM`, which differ only in how they run the engine."""

    _lifecycle: Lifecycle

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    @abc.abstractmethod
    def _start(self, args: EngineArgs) -> None:
        """The constructor's work. It calls `_load`."""

    @contextlib.contextmanager
    def _starting(self, args: EngineArgs) -> Iterator[Starter]:
        """Begins the work that needs no checkpoint. Open that, and start, within the block."""

        def start(checkpoint: Checkpoint) -> Started:
            engine, spec = start_model(args, checkpoint)
            try:
                return engine, image_processor(checkpoint, spec)
            except BaseException:
                engine.close()
                raise

        with head_start(args):
            yield start

    def _load(self, args: EngineArgs) -> Engine:
        """Set every attribute, and hand over the engine, which the caller must close."""
        files = checkpoint_options(args)
        with self._starting(args) as start:
            checkpoint = open_supported(
                args.model, args.revision, args.load_format, files, args.model_impl
            )
            # Options are checked before the weights load, so that a mistake is quick to show.
            defaults = sampling_defaults(args, checkpoint.generation_config)
            chat = chat_settings(args)
            text = with_chat_template(checkpoint.text, args.chat_template)
            self.checkpoint = checkpoint = dataclasses.replace(checkpoint, text=text)
            """Its chat template is the one in use, the operator's if one was given."""
            self.tokenizer = Tokenizer(text, args.max_tokenizer_window)
            engine, images = start(checkpoint)
        try:
            pairs = pair_prompt(engine.config.model, self.tokenizer, args)
            self._preparer = RequestPreparer(
                args, engine.config, checkpoint, self.tokenizer, images
            )
            self._transcriber: Transcriber | None = None
            if engine.config.model.speech:
                from tokenmill.frontend.speech import preparation

                speech = preparation.speech_model(engine.config, checkpoint, self.tokenizer)
                seconds = args.max_audio_seconds
                self._transcriber = preparation.Transcriber(speech, self._preparer, seconds)
        except BaseException:
            engine.close()
            raise

        self.args = args
        self.config = engine.config
        self.model_config = engine.config.model
        """The model's `name`, `task`, `vocab_size` and `max_model_len`."""
        self.default_max_tokens = defaults.max_tokens
        """`max_new_tokens` of the operator or the generation config, if either sets it."""
        settings = sorted(text.chat_templates.items()), chat, defaults, args.logprobs_mode
        eos_token_ids = sorted(checkpoint.eos_token_ids)
        parts = repr((__version__, eos_token_ids, settings, str(engine.config.numerics)))
        if args.pooler_config:
            parts += repr(read_pooler(args.pooler_config))
        if files.tokenizer or files.tokenizer_revision:
            parts += text.tokenizer.to_str()
        if processor_kwargs := files.media.processor_kwargs:
            parts += json.dumps(processor_kwargs, sort_keys=True)
        self._settings_digest = hashlib.sha256(parts.encode()).hexdigest()
        self.default_params = defaults.params
        """Not public, and never to be changed."""
        self._pooler = None
        if (pooling := engine.config.model.pooling) is not None:
            self._pooler = PoolingPreparer(
                engine.config, pooling, self.tokenizer, self._preparer, pairs
            )
        record_usage(args, checkpoint, engine.config)
        return engine

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same request may give other bits."""
        parts = self._settings_digest + self._lifecycle.identity
        return "fp_" + hashlib.sha256(parts.encode()).hexdigest()[:12]

    def fingerprint_of(self, request: PreparedRequest) -> str:
        """`fingerprint`, extended by the content of the request's adapter."""
        adapter = request.choices[0].sequence.adapter
        return f"{self.fingerprint}_{adapter.digest.hex()[:8]}" if adapter else self.fingerprint

    @property
    def takes_images(self) -> bool:
        """Whether prompts may have images."""
        return self._preparer.images is not None

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A fresh copy of the settings that a call without `sampling_params` uses."""
        return self.default_params.clone()

    def check_generates(self) -> None:
        """Raise `InvalidRequestError` for a pooling model."""
        model = self.model_config
        if model.task != "generate":
            does = "embeds texts" if model.task == "embed" else "classifies or scores texts"
            raise InvalidRequestError(f"{model.name} {does}, and cannot generate", "model")

    def _pooling_preparer(self) -> PoolingPreparer:
        if self._transcriber is not None:
            raise InvalidRequestError(
                f"{self.model_config.name} transcribes speech, and cannot embed or score", "model"
            )
        if self._pooler is None:
            raise InvalidRequestError(
                f"{self.model_config.name} generates text; to embed with it, load it with "
                "runner='pooling' (--runner pooling)",
                "model",
            )
        return self._pooler

    def _speech_preparer(self) -> "Transcriber":
        if self._transcriber is None:
            raise InvalidRequestError(
                f"{self.model_config.name} does not take speech; load a Whisper model", "model"
            )
        return self._transcriber

    def _snapshot(self, params: object) -> SamplingParams:
        """A checked copy, which later changes by the caller cannot reach."""
        if params is None:
            return self.get_default_sampling_params()
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                f"sampling_params must be a SamplingParams, got {reprlib.repr(params)}",
                "sampling_params",
            )
        return params.clone()
