"""Speech from espeak-ng, tiny random Whispers, and Transformers' transcripts of both."""

import functools
import io
import json
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tokenmill.frontend.audio.decoding import DurationLimit, read_audio

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"

SHORT = "The weather is cold today, so we will stay at home and read a book."
GERMAN = "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen in den Garten."
LONG = (
    "Good morning, and welcome to the news. The weather will be cold today, with rain in the "
    "north and strong winds along the coast. Drivers should take care on the roads. In other "
    "news, the city has opened a new library near the river. It has more than one million books, "
    "and it is open every day of the week. Children can listen to stories in the afternoon. "
    "Scientists have found water on a distant planet. They say that more work is needed before "
    "we know whether anything lives there. Finally, the football team won its last game of the "
    "year. Thousands of people came to watch. That is all for now. Thank you for listening."
)

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@functools.cache
def speak(text, voice="en-us"):
    """A WAV file at 22,050 Hz."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    return subprocess.run(command, capture_output=True, check=True).stdout


def samples_of(audio, max_seconds=3600):
    return read_audio(audio, DurationLimit(max_seconds))


def as_wav(samples, rate=16_000):
    """16 bits. `samples` is [samples] or [samples, channels]."""
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        out.writeframes(np.round(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def encoded(samples, rate, container, codec, layout="mono"):
    """A file by FFmpeg's encoders, with the same samples in every channel."""
    import av

    file, channels = io.BytesIO(), av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(samples.repeat(channels)[None], "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", container) as out:
        stream = out.add_stream(codec, rate, layout=layout)
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def warble(seconds, seed=0):
    """Tones that change ten times a second, at 16 kHz."""
    count = int(16_000 * seconds)
    pitches = np.random.default_rng(seed).uniform(100, 4000, count // 1600 + 1).repeat(1600)
    return (0.3 * np.sin(2 * np.pi * pitches[:count].cumsum() / 16_000)).astype(np.float32)


def write_whisper(folder: Path, *, multilingual=True, **changes) -> str:
    """Its tokens are bytes. A window is two seconds, so its 100 rows end within a block."""
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "d_model": 64,
        "num_mel_bins": 80,
        "max_source_positions": 100,
        "max_target_positions": 48,
    }
    for half in ("encoder", "decoder"):
        config |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 96}
    config |= changes
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    names = ["endoftext", "startoftranscript", "en", "de", "yue", "translate", "transcribe"]
    names += ["startoflm", "startofprev", "nospeech", "notimestamps"]
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", special=True) for name in names])
    ids = {name: 256 + index for index, name in enumerate(names)}
    generation = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"]),
        "decoder_start_token_id": ids["startoftranscript"],
    }
    config |= generation | {"vocab_size": 256 + len(names) + config["max_source_positions"] + 1}
    generation |= {
        "is_multilingual": multilingual,
        "max_length": config["max_target_positions"],
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_initial_timestamp_index": 10,
        "begin_suppress_tokens": [220, ids["endoftext"]],
        "suppress_tokens": [*range(94, 220), *range(221, 256), *range(257, ids["notimestamps"])],
    }
    if multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": ids[code] for code in ("en", "de", "yue")}
        generation["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _tensors(config):
    rng, width = np.random.default_rng(0), config["d_model"]
    shapes = {
        "encoder.conv1": (width, config["num_mel_bins"], 3),
        "encoder.conv2": (width, width, 3),
    }
    for half, mixers in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        inner, shapes[f"{half}.layer_norm"] = config[f"{half}_ffn_dim"], (width,)
        layer = {"fc1": (inner, width), "fc2": (width, inner), "final_layer_norm": (width,)}
        for mixer in mixers:
            layer |= {f"{mixer}.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
            layer[f"{mixer}_layer_norm"] = (width,)
        for index in range(config[f"{half}_layers"]):
            shapes |= {f"{half}.layers.{index}.{name}": shape for name, shape in layer.items()}
    tables = {
        "encoder.embed_positions": config["max_source_positions"],
        "decoder.embed_positions": config["max_target_positions"],
        "decoder.embed_tokens": config["vocab_size"],
    }
    tensors = {f"{name}.weight": rng.normal(0, 0.4, (rows, width)) for name, rows in tables.items()}
    for name, shape in shapes.items():
        matrix = rng.normal(0, 1.5 * np.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}.weight"] = matrix if shape[1:] else rng.uniform(0.5, 1.5, shape)
        if not name.endswith("k_proj"):
            tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    tensors["decoder.embed_tokens.weight"][256:] *= 0.7  # More text than timestamps.
    for name in tensors:
        tensors[name] *= 3 if "encoder_attn.q_proj" in name else 1  # So that the sound matters.
    # Or the tied head would repeat every token.
    tensors["decoder.layer_norm.weight"] *= rng.choice([-1, 1], width)
    return {f"model.{name}": value.astype(np.float16) for name, value in tensors.items()}


class Reference:
    """Transformers' Whisper, in float32."""

    def __init__(self, model):
        import torch
        from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

        self.model = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        config = self.model.config
        seconds = config.max_source_positions // 50
        self.extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)

    def features(self, audio):
        samples = samples_of(audio)
        is_long = len(samples) > self.extractor.n_samples
        options = {"truncation": False, "padding": "longest"} if is_long else {}
        given = self.extractor(samples, sampling_rate=16_000, return_tensors="pt", **options)
        return given.input_features

    def segments(self, audio, timestamps, **options):
        """The start, end and token ids of each."""
        options |= {"return_timestamps": timestamps, "return_segments": True}
        segments = self.model.generate(self.features(audio), **options)["segments"][0]
        return [(float(s["start"]), float(s["end"]), s["tokens"].tolist()) for s in segments]

    def logprobs(self, audio, token_ids):
        """[tokens, vocabulary], of what follows each token."""
        import torch

        with torch.no_grad():
            output = self.model(self.features(audio), decoder_input_ids=torch.tensor([token_ids]))
        return output.logits[0].log_softmax(dim=-1).numpy()
