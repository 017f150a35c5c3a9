"""The columns of a help page."""

from typing import TYPE_CHECKING

from cyclopts.help import AsteriskRenderer, ColumnSpec, DescriptionRenderer, HelpEntry, NameRenderer

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions

_SHARE_OF_NAMES = 0.35
_INDENT = 2
"""Of each line of a name after its first."""


def help_columns(
    console: "Console", options: "ConsoleOptions", entries: list[HelpEntry]
) -> tuple[ColumnSpec, ...]:
    """Like the usual ones, but wide enough that no flag is broken across lines."""
    longest = max((len(name) for entry in entries for name in entry.all_options), default=0)
    width = max(round(console.width * _SHARE_OF_NAMES), longest + _INDENT)
    marks = ColumnSpec(AsteriskRenderer(), width=1, style="cyclopts.required_marker")
    return (
        *([marks] if any(entry.required for entry in entries) else []),
        ColumnSpec(NameRenderer(width), max_width=width, no_wrap=True, style="cyclopts.name"),
        ColumnSpec(DescriptionRenderer(), overflow="fold"),
    )
