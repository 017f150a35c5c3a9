"""One module per family: its config keys and tensor names, as a description of a stack."""
