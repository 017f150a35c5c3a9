"""Splits the text of a reply into reasoning, content and tool calls."""
