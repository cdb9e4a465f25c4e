"""Reads a configuration file as text."""

from broker.config.errors import ConfigError, Origin

FILE_SIZE_MAX = 1024 * 1024


def read_text(path: str) -> str | None:
    """The file's text with plain newlines and no byte order mark, or None if there is no such file."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(FILE_SIZE_MAX + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}", Origin(path)) from error
    except UnicodeDecodeError as error:
        raise ConfigError("is not UTF-8 text; save it as UTF-8", Origin(path)) from error
    if len(text) > FILE_SIZE_MAX:
        raise ConfigError("is larger than 1 MiB, the limit for a configuration file", Origin(path))
    if "\0" in text:
        raise ConfigError("is not UTF-8 text (it holds NUL bytes); save it as UTF-8", Origin(path))
    return text
