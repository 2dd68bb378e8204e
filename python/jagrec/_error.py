"""The one exception that the package raises."""


class Error(RuntimeError):
    """What jagrec raises. The message says what was expected and what came.

    `kind` is "bad_request" for a call's arguments, "bad_file" for a file that cannot be read or written or is damaged,
    or "out_of_memory". Branch on that: the wording of messages may change.
    """

    __module__ = "jagrec"

    def __init__(self, message: str, kind: str = "bad_request") -> None:
        super().__init__(message)
        self.kind = kind
