"""A thinking block's signature, without which some clients do not send the block back.

It proves nothing here. It carries the reasoning that the client asked not to be shown.
"""

import base64

_MARK = base64.b64encode(b"tokenmill").decode()


def write_signature(hidden_text: str) -> str:
    return _MARK + base64.b64encode(hidden_text.encode()).decode()


def read_signature(signature: str) -> str:
    """The hidden text. Another server's signature has none."""
    try:
        before, _, encoded = signature.partition(_MARK)
        return "" if before else base64.b64decode(encoded).decode()
    except ValueError:
        return ""
