"""Decodes text files."""

from tailwise.common.errors import DataError

# Among all encodings, detection takes a short Western file for Baltic or Hebrew text.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def decode_text(content: bytes, origin: str) -> str:
    """``content`` as text, from UTF-8, UTF-16 or Windows-1252."""
    import chardet  # imported on use, which keeps it out of the start-up time

    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    try:
        return content.decode(detected["encoding"] or "utf-8")
    except UnicodeError:
        raise DataError(
            f"{origin} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8'."
        ) from None
