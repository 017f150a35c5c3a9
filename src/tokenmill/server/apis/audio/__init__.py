"""OpenAI's transcriptions and translations of speech."""
