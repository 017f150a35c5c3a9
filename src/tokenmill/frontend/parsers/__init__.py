"""Reasoning and tool calls: into the prompt, under a grammar, and back out of the reply's text.

`plan.ReplyFormat` is the way in, and `events` holds what comes out.
"""
