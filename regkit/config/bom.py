"""The encoding that a file's byte order mark (BOM) names, for every reader of users' text."""

import codecs


def encoding_from_bom(start: bytes, *, utf32: bool = False) -> str | None:
    """None if the bytes start with no BOM. Decoding as "utf-8" leaves the BOM in the text.

    UTF-32 is looked for only on request, because its little-endian BOM is also UTF-16's followed
    by a NUL.
    """
    if utf32 and start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8" if start.startswith(codecs.BOM_UTF8) else None
