"""Where a request's images may come from, and how many and how large they may be."""

import numbers
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tokenmill.errors import ConfigError
from tokenmill.files import option_path

_DEFAULT_COUNT = 999
_DOMAIN = re.compile(r"\*|([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
NOT_FOR_IMAGES = frozenset(
    """audio_kwargs do_sample_frames fps max_frames min_frames num_frames sampling_rate
    use_audio_in_video videos_kwargs backend device use_fast""".split()  # noqa: SIM905
)
"""Keys of `mm_processor_kwargs` that concern video or sound, or choose among Transformers' code."""


def image_count_limit(limit_mm_per_prompt: Mapping[str, object] | None) -> int:
    """Reads vLLM's forms: `{"image": 4}` and `{"image": {"count": 4}}`."""
    given = (limit_mm_per_prompt or {}).get("image")
    count = given.get("count") if isinstance(given, Mapping) else given
    if count is None:
        return _DEFAULT_COUNT
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 0:
        raise ConfigError(f"limit_mm_per_prompt: image must be a count from 0 up, got {count!r}")
    return int(count)


def image_settings(mm_processor_kwargs: Mapping[str, object] | None) -> dict[str, object]:
    """The values that concern images. Those within `images_kwargs` win, as in Transformers."""
    given = dict(mm_processor_kwargs or {})
    if isinstance(scoped := given.get("images_kwargs"), Mapping):
        given = {**given, "images_kwargs": None, **scoped}
    return {k: value for k, value in given.items() if value is not None and k not in NOT_FOR_IMAGES}


def media_domains(given: Iterable[str] | None) -> frozenset[str]:
    """Each is `host`, `host:port` or `*`, in lower case and in ASCII."""
    domains = frozenset(domain.lower() for domain in given or ())
    for domain in domains:
        if not _DOMAIN.fullmatch(domain):
            raise ConfigError(
                "allowed_media_domains takes hosts, such as example.com, example.com:8080 or "
                f"[::1], or * for all; got {domain!r}"
            )
    return frozenset(re.sub(r"[\w-]+", _as_ascii, domain) for domain in domains)


def _as_ascii(label: re.Match[str]) -> str:
    return label[0] if label[0].isascii() else "xn--" + label[0].encode("punycode").decode()


def media_folder(given: str | None) -> Path | None:
    """With its links resolved."""
    if not given:
        return None
    folder = option_path("allowed_local_media_path", given)
    if not folder.is_dir():
        raise ConfigError(f"allowed_local_media_path: {given} is not a folder")
    return folder.resolve()
