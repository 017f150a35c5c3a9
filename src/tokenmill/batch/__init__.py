"""OpenAI's batch files, answered by the routes' own logic with no HTTP in between."""
