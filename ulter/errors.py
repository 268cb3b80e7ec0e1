"""The errors that ulter raises on purpose."""


class UlterError(Exception):
    """Something the user can put right. The message says what, where and how."""


class DataError(UlterError, ValueError):
    """A log, a feature table or a stored file cannot be used as it is."""


class SettingsError(UlterError, ValueError):
    """A setting or an argument is unknown or out of range."""


class CalibrationError(DataError):
    """The log holds nothing that the chosen method can measure a curve from."""


class PassingError(UlterError):
    """A fault that may clear by itself, such as a server that does not answer."""


def require_format(stored: dict[str, object], kind: str, newest: int) -> None:
    """Refuse a stored object of another kind, or one written by a later release."""
    version = stored.get("version")
    if stored.get("format") != kind or not isinstance(version, int):
        raise DataError(f"This is not a stored {kind}.")
    if version > newest:
        raise DataError(
            f"This {kind} has format version {version}, and this release reads up to version "
            f"{newest}. Upgrade ulter to open it."
        )


def count_of(count: int, noun: str) -> str:
    """Such as "1 file" or "1,200 files"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
