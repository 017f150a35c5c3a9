"""The `tokenmill` command. Only the command line is public; these modules are not."""
