"""The error for a model, an adapter, a file or a setting that cannot be used."""

from .. import Error


class InputError(Error, ValueError):
    """Its message names the cause, so the commands print it without a traceback."""
