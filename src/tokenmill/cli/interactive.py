"""`tokenmill chat` and `tokenmill complete`."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from tokenmill.cli.attachments import AttachedImage, content_of, read_attachment
from tokenmill.cli.client import Client, ClientRequest
from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import OptionalEngineFlags
from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError, InvalidRequestError

_DEFAULT_URL = "http://127.0.0.1:8000/v1"
_COMPLETION_TOKENS = 256
_GREETING = (
    "/attach FILE adds an image or a text to the next message, /clear starts a new conversation, "
    "/exit or Ctrl-D leaves, and /help shows this. Ctrl-C stops a reply."
)
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ATTACH = Parameter(allow_leading_hyphen=True, json_list=False, show_default=False, metavar="FILE")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Session:
    quick: Annotated[str | None, Parameter(alias="-q", allow_leading_hyphen=True)] = None
    """Send this one text, and exit. Otherwise each line of standard input is sent."""

    max_tokens: int | None = None
    """The most tokens in a reply. By default 256 for a completion, and no limit for a chat."""

    temperature: float | None = None
    """0 is greedy. By default, the model's own setting."""

    top_p: float | None = None
    """Sample among the likeliest tokens that make up this probability."""

    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""

    min_p: float | None = None
    """Leave out tokens that are less likely than this share of the likeliest."""

    repetition_penalty: float | None = None
    """Above 1, tokens of the prompt and the reply so far become less likely."""

    stats: bool = True
    """After each reply, print its length and speed to standard error."""

    url: str | None = None
    """The server to use when no model is given. By default `http://127.0.0.1:8000/v1`."""

    model_name: str | None = None
    """Which of the server's models to use. By default its first."""

    api_key: Annotated[str | None, Parameter(env_var="TOKENMILL_API_KEY")] = None
    """For a server that asks for one."""

    def sampling(self) -> dict[str, object]:
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def chat(
    engine: OptionalEngineFlags = None,
    *,
    system_prompt: str | None = None,
    attach: Annotated[tuple[str, ...], _ATTACH] = (),
    session: Session | None = None,
    config: ConfigFlag = None,
) -> None:
    """Chat with a model, or with a running server. Ctrl-C stops a reply, and Ctrl-D leaves.

    Args:
        system_prompt: Opens the conversation.
        attach: An image or a text file to add to the first message, or `-` for standard input.
            Repeat the flag for several.
    """
    session = session or Session()
    if "-" in attach and session.quick is None:
        raise ConfigError("--attach - takes all of standard input, so give the message with -q")
    attached = [read_attachment(name) for name in attach]
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    turns: list[dict[str, object]] = []
    for_next: list[str | AttachedImage] = []
    with _client(engine, session) as client:
        if _is_interactive(session):
            print(_GREETING, file=sys.stderr)
        for line in _lines(session):
            match line.strip() if session.quick is None else None:
                case "/exit":
                    break
                case "/help":
                    print(_GREETING, file=sys.stderr)
                case "/clear":
                    turns.clear()
                    for_next.clear()
                    print("[a new conversation]", file=sys.stderr)
                case str(command) if command.startswith("/attach "):
                    for_next += _attach(command.removeprefix("/attach "), session)
                case _:
                    content = content_of(for_next if turns else attached + for_next, line)
                    for_next.clear()
                    asked = [*turns, {"role": "user", "content": content}]
                    request = ClientRequest(
                        [*opening, *asked], session.max_tokens, session.sampling()
                    )
                    if (answer := _print_reply(client, request, session)) is not None:
                        turns = [*asked, {"role": "assistant", "content": answer}]


def _attach(typed: str, session: Session) -> list[str | AttachedImage]:
    """A terminal puts quotes around a file that is dragged into it. A dialogue outlives a typo."""
    name = typed.strip().strip("'\"")
    try:
        return [read_attachment("./-" if name == "-" else name)]
    except ConfigError as error:
        if not _is_interactive(session):
            raise
        print(f"[{str(error).removeprefix('--attach: ')}]", file=sys.stderr)
        return []


def complete(
    engine: OptionalEngineFlags = None, *, session: Session | None = None, config: ConfigFlag = None
) -> None:
    """Continue text with a model, or with a running server."""
    session = session or Session()
    max_tokens = _COMPLETION_TOKENS if session.max_tokens is None else session.max_tokens
    with _client(engine, session) as client:
        for line in _lines(session):
            _print_reply(client, ClientRequest(line, max_tokens, session.sampling()), session)


@contextlib.contextmanager
def _client(engine: EngineArgs | None, session: Session) -> Iterator[Client]:
    if engine is None:
        from tokenmill.cli.remote import RemoteModel

        yield RemoteModel(session.url or _DEFAULT_URL, session.model_name, session.api_key)
    elif session.url or session.model_name:
        raise ConfigError("give a model to load, or --url and --model-name of a server, not both")
    else:
        from tokenmill.cli.local import LocalModel

        with contextlib.closing(LocalModel(engine)) as model:
            yield model


def _is_interactive(session: Session) -> bool:
    return session.quick is None and sys.stdin.isatty()


def _lines(session: Session) -> Iterator[str]:
    if session.quick is not None:
        yield session.quick
        return
    if _is_interactive(session):
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` line editing and history
    try:
        while True:
            line = input("> " if _is_interactive(session) else "")
            if (line := line.removeprefix("\ufeff").removesuffix("\r")).strip():
                yield line
    except EOFError:
        if _is_interactive(session):
            print()
    except UnicodeDecodeError:
        raise ConfigError(f"standard input is not {sys.stdin.encoding} text") from None


def _print_reply(client: Client, request: ClientRequest, session: Session) -> str | None:
    """Print one reply as it comes, and return it. A dialogue outlives a refusal and a Ctrl-C."""
    pieces: list[str] = []
    times = [time.perf_counter()]

    def show(text: str, is_reasoning: bool) -> None:
        times[2:] = [time.perf_counter()]
        if not is_reasoning:
            pieces.append(text)
        stream = sys.stderr if is_reasoning else sys.stdout
        stream.write(_TERMINAL_CONTROLS.sub("", text) if stream.isatty() else text)
        stream.flush()

    try:
        count = client.reply(request, show)
    except (KeyboardInterrupt, InvalidRequestError) as error:
        if not _is_interactive(session):
            raise
        print(f"\n[{str(error) or 'stopped'}]", file=sys.stderr)
        return "".join(pieces) or None
    print(flush=True)
    if session.stats and count is not None and len(times) > 1:
        start, first, last = times[0], times[1], times[-1]
        rate = f", then {(count - 1) / (last - first):.1f} tokens/s" if last > first else ""
        print(f"[{count} tokens; first after {first - start:.2f} s{rate}]", file=sys.stderr)
    return "".join(pieces)
