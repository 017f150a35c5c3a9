"""Whisper at int8 against faster-whisper at int8, on one recording and on several at once.

`python -m benchmarks.speech`, after `pip install faster-whisper`. It needs espeak-ng.
"""

import difflib
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import cyclopts
import faster_whisper
import numpy as np

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM, TranscriptionParams
from tokenmill.backends.batch import Floats
from tokenmill.config.machine import Machine
from tokenmill.frontend.audio.decoding import SAMPLE_RATE, DurationLimit, read_audio

_SENTENCES = (
    "Good morning, and welcome to the news.",
    "The weather will be cold today, with rain in the north and strong winds along the coast.",
    "The city has opened a new library near the river.",
    "It has more than one million books, and it is open every day of the week.",
    "Children can listen to stories in the afternoon.",
    "Scientists have found water on a distant planet.",
    "The price of bread has gone up again this month.",
    "A new train will run between the airport and the old town.",
    "The football team won its last game of the year.",
    "Thousands of people came to watch.",
    "Doctors say that a short walk after dinner is good for the heart.",
)
_SENTENCES_EACH = 7
_REST_SECONDS = 0.3
"""For the idle threads of the last contender to stop spinning."""

Contender = Callable[[Sequence[Floats]], str]


def speak(number: int) -> Floats:
    """About 25 seconds. No two are the same."""
    first = number % len(_SENTENCES)
    text = " ".join(itertools.islice(itertools.cycle(_SENTENCES), first, first + _SENTENCES_EACH))
    command = ["espeak-ng", "-v", "en-us", "-s", str(155 + number), "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return read_audio(wav, DurationLimit(30))


def peers(folder: str, threads: int, timestamps: bool) -> Mapping[str, Contender]:
    """Its four ways to run. Each decodes greedily, once, without looking for silence first."""
    options = {"language": "en", "beam_size": 1, "temperature": 0, "vad_filter": False}
    options |= {"without_timestamps": not timestamps, "condition_on_previous_text": False}
    load = functools.partial(faster_whisper.WhisperModel, folder, device="cpu", compute_type="int8")
    whole, split = load(cpu_threads=threads), load(cpu_threads=1, num_workers=threads)

    def one(model: faster_whisper.WhisperModel, samples: Floats) -> str:
        return "".join(segment.text for segment in model.transcribe(samples, **options)[0])

    def by_workers(recordings: Sequence[Floats]) -> str:
        with ThreadPoolExecutor(threads) as pool:
            return "".join(pool.map(functools.partial(one, split), recordings))

    def batched(model: faster_whisper.WhisperModel, recordings: Sequence[Floats]) -> str:
        bounds = itertools.accumulate((len(each) / SAMPLE_RATE for each in recordings), initial=0.0)
        clips = [{"start": start, "end": end} for start, end in itertools.pairwise(bounds)]
        segments, _ = faster_whisper.BatchedInferencePipeline(model).transcribe(
            np.concatenate(recordings), clip_timestamps=clips, batch_size=len(clips), **options
        )
        return "".join(segment.text for segment in segments)

    def batched_by_workers(recordings: Sequence[Floats]) -> str:
        size = -(-len(recordings) // threads)
        batches = [recordings[first : first + size] for first in range(0, len(recordings), size)]
        with ThreadPoolExecutor(threads) as pool:
            return "".join(pool.map(functools.partial(batched, split), batches))

    return {
        "faster-whisper, in turn": lambda recordings: "".join(one(whole, r) for r in recordings),
        "faster-whisper, a worker a core": by_workers,
        "faster-whisper, batched": functools.partial(batched, whole),
        "faster-whisper, a batch a core": batched_by_workers,
    }


def main(
    model: str = "openai/whisper-base",
    *,
    counts: tuple[int, ...] = (1, 8),
    timestamps: bool = False,
    rounds: int = 5,
) -> None:
    """Both sides get samples at 16 kHz and the language. The spectrogram is timed too."""
    threads, params = (
        Machine().num_threads(),
        TranscriptionParams(language="en", timestamps=timestamps),
    )
    with tempfile.TemporaryDirectory() as folder:
        convert = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", model]
        convert += ["--output_dir", folder, "--force", "--quantization", "int8"]
        subprocess.run(
            [*convert, "--copy_files", "tokenizer.json", "preprocessor_config.json"], check=True
        )
        theirs = peers(folder, threads, timestamps)
    llm = LLM(model, quantization="int8", num_threads=threads)

    def ours(recordings: Sequence[Floats]) -> str:
        llm.reset_prefix_cache()  # Or no window would be encoded again.
        return " ".join(t.text for t in llm.transcribe(list(recordings), params, use_tqdm=False))

    def rate(contender: Contender, recordings: Sequence[Floats]) -> float:
        time.sleep(_REST_SECONDS)
        return sum(map(len, recordings)) / SAMPLE_RATE / seconds(lambda: contender(recordings))

    print(f"{model} on {threads} threads, against faster-whisper {faster_whisper.__version__}")
    for count in counts:
        recordings, contenders = list(map(speak, range(count))), {"tokenmill": ours, **theirs}
        print(f"\n{count} at once, {sum(map(len, recordings)) / SAMPLE_RATE:.0f} seconds in all")
        words = {name: each(recordings).split() for name, each in contenders.items()}
        for name, its in words.items():
            alike = difflib.SequenceMatcher(None, words["tokenmill"], its, autojunk=False).ratio()
            print(f"{name:36}{len(its):8} words, {alike:.0%} as tokenmill's")
        rates = {name: functools.partial(rate, c, recordings) for name, c in contenders.items()}
        take_turns(rates, rounds, "times real time")


if __name__ == "__main__":
    cyclopts.run(main)
