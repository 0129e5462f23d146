"""The error that the command line shows as one line, with no traceback."""


class UserError(Exception):
    """A file, flag or setting that the user can mend. The message names the cause."""
