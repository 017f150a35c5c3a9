"""The models behind a port: one that stays, or several that share the memory and the cores."""
