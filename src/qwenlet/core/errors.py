"""Errors that a user can fix. Each message names the cause and the fix."""

from importlib.util import find_spec


class Error(Exception):
    """The base of every error that qwenlet raises on purpose."""


class ModelError(Error):
    """A model is missing, damaged or of a kind that cannot be run."""


class DownloadError(Error):
    """A hub refused a download, or it broke off."""


class RequestError(Error, ValueError):
    """A prompt or a setting is wrong."""


class ContextError(RequestError):
    """A prompt does not fit the context."""

    def __init__(self, num_tokens: int, limit: int, at_least: bool = False) -> None:
        super().__init__(
            f"The prompt has {'over ' * at_least}{num_tokens:,} tokens, and the context holds {limit:,} "
            "including the reply. Shorten the prompt, or raise --context."
        )
        self.num_tokens, self.limit = num_tokens, limit


class ClosedError(Error):
    """A model was used after it was closed, or was closed while it worked."""

    def __init__(self, message: str = "The model is closed. Load it again.") -> None:
        super().__init__(message)


class ResourceError(Error):
    """Memory or disk space is short."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise Error(f'{purpose} needs {missing[0]}. In qwenlet\'s folder, run: pip install ".[{extra}]"')
