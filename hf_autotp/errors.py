"""The exception for a run that hf_autotp refuses."""


class RefusalError(ValueError):
    """The error for a setting, model or checkpoint that cannot be used. It names the cause and the way out.

    Code that goes on after a refusal catches this class alone, so that it never takes a bug for one.
    """
