from dataclasses import dataclass

__all__ = ["Status"]


@dataclass(frozen=True)
class Status:
    """True on success. A failure holds its reason as an exception that has not been raised."""

    error: Exception | None = None

    def __bool__(self) -> bool:
        return self.error is None

    def __str__(self) -> str:
        return "supported" if self else str(self.error)

    @classmethod
    def success(cls) -> "Status":
        return cls()

    @classmethod
    def fail(cls, error: str | Exception) -> "Status":
        return cls(ValueError(error) if isinstance(error, str) else error)

    def raise_on_error(self) -> None:
        if self.error is not None:
            raise self.error
