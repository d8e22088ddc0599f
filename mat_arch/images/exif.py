"""Reading EXIF data, and removing from it what identifies a place or a device."""

from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from PIL import Image
from PIL.ExifTags import IFD, Base

# The EXIF tags that say nothing of a place or a device: authorship, titles, dates, exposure and colour.
_PUBLIC_TAGS = {
    *(Base.Artist, Base.Copyright, Base.XPAuthor, Base.ImageDescription, Base.XPTitle, Base.Rating),
    *(Base.DateTime, Base.DateTimeOriginal, Base.DateTimeDigitized, Base.XResolution, Base.YResolution),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.ExposureBiasValue, Base.FocalLength, Base.Flash),
    *(Base.ResolutionUnit, Base.ColorSpace, Base.Gamma, Base.WhitePoint, Base.PrimaryChromaticities, Base.ExifVersion),
}
# The tags for authorship, with their names in PNG's text chunks and in XMP's Dublin Core.
CREDIT_TAGS = {Base.Artist: ("Author", "creator"), Base.Copyright: ("Copyright", "rights")}


def read_exif(image: Image.Image) -> tuple[int, bytes]:
    """Return the orientation, and the EXIF without the orientation and size. Ignore broken EXIF, as viewers do.

    The author and copyright are taken from TIFF tags, PNG text or XMP if the EXIF lacks them.
    """
    orientation, exif = 1, Image.Exif()
    with suppress(Exception):
        orientation = image.getexif().get(Base.Orientation, 1)
        exif.load(image.info.get("exif") or b"")
        for tag in (Base.Orientation, Base.ImageWidth, Base.ImageLength):
            exif.pop(tag, None)
        for tag in (Base.ExifImageWidth, Base.ExifImageHeight) if IFD.Exif in exif else ():
            exif.get_ifd(IFD.Exif).pop(tag, None)
    with suppress(Exception):
        for tag, (png_key, xmp_key) in CREDIT_TAGS.items():
            if credit := image.getexif().get(tag) or (image.info.get(png_key) or _xmp_text(image, xmp_key)).encode():
                exif[tag] = credit
    return orientation, _to_bytes(exif)


def public_exif(content: bytes) -> bytes:
    """Return only those EXIF tags that are known to identify neither a place nor a device."""
    old, new = Image.Exif(), Image.Exif()
    with suppress(Exception):
        old.load(content)
        new.update({tag: value for tag, value in old.items() if tag in _PUBLIC_TAGS})
        if details := {tag: value for tag, value in old.get_ifd(IFD.Exif).items() if tag in _PUBLIC_TAGS}:
            new[IFD.Exif] = details
    return _to_bytes(new)


def tiff_credits(content: bytes) -> list[tuple[Any, ...]]:
    """Return the author and copyright in EXIF data, as `extratags` for tifffile."""
    exif = Image.Exif()
    exif.load(content)
    return [(tag, "s", 0, exif[tag].encode("latin-1")) for tag in CREDIT_TAGS if isinstance(exif.get(tag), str)]


def _xmp_text(image: Image.Image, name: str) -> str:
    with suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(image.info.get("xmp") or b"")
        texts = (text for each in root.iter(f"{{http://purl.org/dc/elements/1.1/}}{name}") for text in each.itertext())
        return "; ".join(text.strip() for text in texts if text.strip())
    return ""


def _to_bytes(exif: Image.Exif) -> bytes:
    """Serialise EXIF data, or return b"" if it is empty or broken."""
    with suppress(Exception):
        for tag, value in exif.items():
            if isinstance(value, str) and not value.isascii():  # Pillow reads bytes as Latin-1, but would write "?".
                exif[tag] = value.encode("latin-1", "replace")
        return exif.tobytes() if exif else b""
    return b""
