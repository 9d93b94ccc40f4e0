"""The signatures of thinking blocks, which clients send back unchanged.

Nothing is signed. When the client asks not to see the thinking, the signature carries it, so that the next step of a
tool loop has the same prompt and finds it in the cache.
"""

import base64
import binascii

UNSIGNED = "unsigned"  # clients drop a thinking block that has no signature
CARRIER = "thinking:"


def carrying(reasoning: str) -> str:
    """A signature that holds this reasoning."""
    return CARRIER + base64.b64encode(reasoning.encode()).decode()


def carried_by(signature: str) -> str:
    """The reasoning in a signature. Those of other servers hold none that can be read."""
    if not signature.startswith(CARRIER) or not signature.isascii():
        return ""
    try:
        return base64.b64decode(signature.removeprefix(CARRIER)).decode(errors="replace")
    except binascii.Error:
        return ""
