"""Assembles a parser's events into a whole reply, as a client of a stream would."""

from types import SimpleNamespace

from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Content, Reasoning


def join_events(events):
    events = list(events)

    def text(kind, index=None):
        chosen = (e for e in events if isinstance(e, kind) and getattr(e, "index", None) == index)
        return "".join(event.text for event in chosen)

    calls = tuple(
        SimpleNamespace(id=event.id, name=event.name, arguments=text(Arguments, event.index))
        for event in events
        if isinstance(event, CallStart)
    )
    return SimpleNamespace(reasoning=text(Reasoning), content=text(Content), tool_calls=calls)
