"""vLLM's prompts for Whisper: one window of sound, and the decoder's first tokens."""

import dataclasses
from collections.abc import Mapping

from tokenmill.config.sections import SpeechConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.audio.decoding import DurationLimit, read_audio
from tokenmill.frontend.audio.spectrogram import FRAMES_PER_SECOND, Spectrogram
from tokenmill.frontend.text.encoding import PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.prompts import checked_token_ids
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.messages.media import Media, PlacedMedia
from tokenmill.messages.request import EngineRequest


def after_window(sequence: EngineRequest, window: Media, config: SpeechConfig) -> EngineRequest:
    """Gives the window its positions. They repeat a token of the prompt, so no penalty changes."""
    prompt = sequence.prompt[:1] * config.text_start + sequence.prompt
    return dataclasses.replace(sequence, prompt=prompt, media=(PlacedMedia(0, window),))


def split_window(
    prompt: object,
    params: SamplingParams,
    config: SpeechConfig,
    vocab_size: int,
    encoder: PromptEncoder,
    tokenizer: Tokenizer,
) -> tuple[Mapping[str, object], Media]:
    """The decoder's prompt as token ids, and the window."""
    match prompt:
        case {"encoder_prompt": {"multi_modal_data": {"audio": audio, **unused}}, **others}:
            rest = others.get("decoder_prompt")
        case {"multi_modal_data": {"audio": audio, **unused}, **others}:
            rest = {key: value for key, value in others.items() if key != "multi_modal_uuids"}
        case _:
            raise InvalidRequestError(
                "this model transcribes speech, and cannot continue a text; use "
                "/v1/audio/transcriptions, transcribe, or a prompt with multi_modal_data['audio']",
                "model",
            )
    if params.prompt_logprobs is not None:
        raise InvalidRequestError("prompt_logprobs cannot score sound", "prompt_logprobs")
    if isinstance(audio, list) and len(audio) == 1:
        audio = audio[0]
    if unused or isinstance(audio, list):
        raise InvalidRequestError(
            "multi_modal_data must hold one recording under 'audio', and nothing else",
            "multi_modal_data",
        )
    text, given, salt = encoder.unpack(rest or "")
    if given is None:
        given = tokenizer.encode(text or "", add_special_tokens=False)
    ids = checked_token_ids(given, vocab_size, "prompt")
    starts = tokenizer.encode("<|startoftranscript|><|startofprev|>", add_special_tokens=False)
    if not ids or ids[0] not in starts:
        ids = [starts[0], *ids]
    limit = DurationLimit(config.num_frames / FRAMES_PER_SECOND, "a prompt holds; use transcribe")
    window = Spectrogram(read_audio(audio, limit), config).window(0)
    return {"prompt": text, "prompt_token_ids": ids, "cache_salt": salt}, window
