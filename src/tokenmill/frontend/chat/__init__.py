"""Conversations: the chat template, tools and reasoning, and the parsers of replies."""
