"""Errors for unusable input. A readable model with wrong metadata is a finding, never an error."""

from endmark.advice import Advice, Command


class EndmarkError(Exception):
    """The input or the call is unusable. The message is one printable line that names the cause."""

    def __init__(self, *message: str | Command) -> None:
        self.message = Advice(*message)
        super().__init__(str(self.message))


class ModelError(EndmarkError):
    """The model cannot be found, fetched or read."""


class NotAModel(ModelError):
    """A valid GGUF that has no token contract, such as a projector."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name}: {cause}")
        self.cause = cause


class FileChanged(ModelError):
    """The file changed between two reads."""


class RepairInterrupted(ModelError):
    """A repair in place began and did not finish."""

    cause = "a repair in place was interrupted, or is under way"
    advice = Advice(Command("fix", "--in-place"), " finishes it, and ", Command("undo"), " restores the original")

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}: {self.cause}; ", self.advice)


class EngineFailed(ModelError):
    """An engine that we started cannot run the file."""


class InPlaceRefused(EndmarkError):
    """Changing this file or folder in place would do harm. A copy can be repaired."""


class OllamaBlob(InPlaceRefused):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is an Ollama blob, which is named by its hash and shared between models")


class SourceError(EndmarkError):
    """A source model cannot be found, fetched or read, or belongs to another model."""


class DataError(EndmarkError):
    """Training data cannot be read at all."""


class UsageError(EndmarkError):
    """An argument is wrong, such as an unknown engine or an id outside the vocabulary."""


class SourceInPlaceOfGguf(UsageError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is a source model and not a GGUF; convert it first, and name it with --source")


class WrongResults(UsageError):
    """A model would run, and give other vectors or scores than it should."""

    def __init__(self, results: str, cause: str) -> None:
        super().__init__(f"{results} would be wrong: ", cause)


class WriteError(EndmarkError):
    """The result cannot be written. Nothing was lost."""


def reason(error: OSError) -> str:
    """The system's words for a failure, without Python's errno and path decoration."""
    return (error.strerror or str(error)).lower()
