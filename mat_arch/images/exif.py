"""Reading EXIF data, and removing from it what identifies a place or a device."""

import re
from contextlib import suppress
from typing import Any

from PIL import Image, IptcImagePlugin
from PIL.ExifTags import IFD, Base

from mat_arch.images.xmp import dublin_core_text

# The EXIF tags that say nothing of a place or a device: authorship, titles, dates, exposure and colour.
_PUBLIC_TAGS = {
    *(Base.Artist, Base.Copyright, Base.XPAuthor, Base.ImageDescription, Base.XPTitle, Base.Rating),
    *(Base.DateTime, Base.DateTimeOriginal, Base.DateTimeDigitized, Base.XResolution, Base.YResolution),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.ExposureBiasValue, Base.FocalLength, Base.Flash),
    *(Base.ResolutionUnit, Base.ColorSpace, Base.Gamma, Base.WhitePoint, Base.PrimaryChromaticities, Base.ExifVersion),
}
# The tags for titles and authorship, with their keys in PNG's text chunks, in XMP's Dublin Core and in IPTC.
TEXT_TAGS = {
    Base.XPTitle: ("Title", "title", (2, 5)),
    Base.ImageDescription: ("Description", "description", (2, 120)),
    Base.Artist: ("Author", "creator", (2, 80)),
    Base.Copyright: ("Copyright", "rights", (2, 116)),
}
# Devices describe themselves in the title or description: in XML, JSON or key=value pairs, or with a fixed phrase.
_DEVICE_DATA = re.compile(r'<[?a-zA-Z]|\{\s*"|\w ?=')
_DEVICE_PHRASE = re.compile(r"\bDCIM\b|\bDSC\b|DIGITAL CAMERA|CAMERA PICTURES")


def read_exif(image: Image.Image) -> tuple[int, bytes]:
    """Return the orientation, and the EXIF without the orientation and size. Ignore broken EXIF, as viewers do.

    The title, description, author and copyright are taken from TIFF tags, PNG text, XMP or IPTC if the EXIF lacks them.
    """
    orientation, exif = 1, Image.Exif()
    with suppress(Exception):
        orientation = image.getexif().get(Base.Orientation, 1)
        exif.load(image.info.get("exif") or b"")
        if image.format == "AVIF":  # Only the container's rotation counts, which Pillow puts here, and not the XMP's.
            orientation = exif.get(Base.Orientation, 1)
        for tag in (Base.Orientation, Base.ImageWidth, Base.ImageLength):
            exif.pop(tag, None)
        for tag in (Base.ExifImageWidth, Base.ExifImageHeight) if IFD.Exif in exif else ():
            exif.get_ifd(IFD.Exif).pop(tag, None)
    for tag in TEXT_TAGS:
        with suppress(Exception):
            if not _decode(tag, exif.get(tag)) and (text := _find_text(image, tag)):
                exif[tag] = f"{text}\0".encode("utf-16-le") if tag == Base.XPTitle else text.encode()
    return orientation, _to_bytes(exif)


def public_exif(content: bytes) -> bytes:
    """Return only those EXIF tags that are known to identify neither a place nor a device."""
    old, new = Image.Exif(), Image.Exif()
    with suppress(Exception):
        old.load(content)
        captions = Base.XPTitle, Base.ImageDescription
        public = _PUBLIC_TAGS - {tag for tag in captions if is_from_device(content, _decode(tag, old.get(tag)))}
        new.update({tag: value for tag, value in old.items() if tag in public})
        if details := {tag: value for tag, value in old.get_ifd(IFD.Exif).items() if tag in _PUBLIC_TAGS}:
            new[IFD.Exif] = details
    return _to_bytes(new)


def is_from_device(content: bytes, caption: str) -> bool:
    """Return whether a device wrote this title or description, such as "SONY DSC". `content` is the image's EXIF."""
    exif = Image.Exif()
    exif.load(content)
    maker, model = (_decode(tag, exif.get(tag)) for tag in (Base.Make, Base.Model))
    # Devices write the maker in capitals, so "Apple pie" is a caption even from an iPhone.
    names = filter(None, (*maker.upper().split()[:1], model))
    names_device = any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", caption) for name in names)
    return names_device or bool(_DEVICE_DATA.search(caption) or _DEVICE_PHRASE.search(caption))


def png_texts(content: bytes) -> dict[str, str]:
    """Return the titles and authorship in EXIF data, by their keys in PNG's text chunks."""
    return {TEXT_TAGS[tag][0]: text for tag, text in _texts(content).items()}


def tiff_texts(content: bytes) -> list[tuple[Any, ...]]:
    """Return the titles and authorship in EXIF data, as `extratags` for tifffile."""
    texts = _texts(content)
    title = f"{texts.pop(Base.XPTitle, '')}\0".encode("utf-16-le")
    tags = [(tag, "s", 0, text.encode()) for tag, text in texts.items()]
    return [*tags, (Base.XPTitle, "B", len(title), title)] if any(title) else tags


def _texts(content: bytes) -> dict[Base, str]:
    exif = Image.Exif()
    exif.load(content)
    return {tag: text for tag in TEXT_TAGS if (text := _decode(tag, exif.get(tag)))}


def _find_text(image: Image.Image, tag: Base) -> str:
    png_key, xmp_key, iptc_key = TEXT_TAGS[tag]
    text = _decode(tag, image.getexif().get(tag))  # This also has TIFF's tags, and the EXIF in ImageMagick's PNG text.
    if text and not (tag == Base.ImageDescription and _DEVICE_DATA.search(text)):  # Data would be untrue of a result.
        return text
    if text := image.info.get(png_key) or dublin_core_text(image.info.get("xmp"), xmp_key):
        return text
    return _decode(None, (IptcImagePlugin.getiptcinfo(image) or {}).get(iptc_key))  # type: ignore[arg-type]


def _decode(tag: Base | None, value: object) -> str:
    """Return the text in a tag's value. Windows's title is UTF-16, and the rest is UTF-8 or else Latin-1."""
    raw = value.encode("latin-1", "replace") if isinstance(value, str) else value
    if not isinstance(raw, bytes):
        return ""
    try:
        text = raw.decode("utf-16-le" if tag == Base.XPTitle else "utf-8")
    except UnicodeDecodeError:
        text = raw.decode("latin-1")
    return text.strip("\0 ")


def _to_bytes(exif: Image.Exif) -> bytes:
    """Serialise EXIF data, or return b"" if it is empty or broken."""
    with suppress(Exception):
        for tag, value in exif.items():
            if isinstance(value, str) and not value.isascii():  # Pillow reads bytes as Latin-1, but would write "?".
                exif[tag] = value.encode("latin-1", "replace")
        return exif.tobytes() if exif else b""
    return b""
