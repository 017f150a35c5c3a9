"""OpenAI's chat completions, onto which responses and Anthropic's messages are translated."""
