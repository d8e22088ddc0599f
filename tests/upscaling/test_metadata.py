"""Titles and XMP are kept, apart from what identifies a place or a device."""

import zlib
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest
import tifffile
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base

from mat_arch import upscale_image
from tests.upscaling.tools import filter_net, noise

IMAGE = Image.fromarray(noise(4, 6))
TITLE = "Zoë's 猫"
XMP = f"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:dc="http://purl.org/dc/elements/1.1/"
 xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:aux="http://ns.adobe.com/exif/1.0/aux/"
 xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" xmlns:drone="http://example.com/SECRET/">
<rdf:Description xmp:Rating="4" tiff:Orientation="6" exif:GPSLatitude="SECRET" aux:SerialNumber="SECRET"
 xmp:CreatorTool="SECRET" drone:Altitude="SECRET">
 <photoshop:City>SECRET</photoshop:City><dc:coverage>SECRET</dc:coverage>
 <dc:title><rdf:Alt><rdf:li xml:lang="x-default">{TITLE}</rdf:li>
 <rdf:li xml:lang="de">Katze</rdf:li></rdf:Alt></dc:title>
</rdf:Description>
<rdf:Description><dc:subject><rdf:Bag>
 <rdf:li tiff:Model="SECRET">pets<exif:GPSLongitude>SECRET</exif:GPSLongitude></rdf:li>
</rdf:Bag></dc:subject></rdf:Description>
</rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def save(path, xmp=XMP):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp.decode(errors="replace"))
    IMAGE.save(path, xmp=xmp, pnginfo=text, **{"tiffinfo": {Base.XMLPacket: xmp}} if path.endswith("tif") else {})
    return path


def title_of(path):
    return Image.open(path).getexif()[Base.XPTitle].decode("utf-16-le").rstrip("\0")


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("source", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"])
def test_xmp_is_kept_without_places_and_devices(upscale, source, suffix):
    upscale(save(source), "-o", f"plain.{suffix}")
    upscale(source, "-o", f"kept.{suffix}", "--keep-metadata")
    assert [Path(f"{name}.{suffix}").read_bytes().count(b"SECRET") for name in ("plain", "kept")] == [0, 9]
    for result in Image.open(f"plain.{suffix}"), upscale_image(Image.open(source), filter_net()):
        root = ElementTree.fromstring(xmp := result.info["xmp"])
        assert [item.text for item in root.findall(".//{*}li")] == [TITLE, "Katze", "pets"]
        assert b'xmp:Rating="4"' in xmp and b'xml:lang="de"' in xmp and b"SECRET" not in xmp
    kept = Image.open(f"kept.{suffix}")
    assert kept.size == ((12, 8) if source == "a.avif" else (8, 12)) and b"Orientation" not in kept.info["xmp"]
    assert title_of(f"plain.{suffix}") == TITLE


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
@pytest.mark.parametrize("source", ["exif.jpg", "iptc.jpg", "text.png", "late.png", "tags.tif"])
def test_a_title_survives_from_any_field(upscale, source, suffix):
    exif, text, raw = Image.Exif(), PngImagePlugin.PngInfo(), TITLE.encode()
    exif[Base.XPTitle] = f"{TITLE}\0".encode("utf-16-le")
    text.add_itxt("Title", TITLE)
    IMAGE.save("exif.jpg", exif=exif)
    IMAGE.save("tags.tif", exif=exif)
    IMAGE.save("text.png", pnginfo=text)
    record = b"\x1c\2\5" + len(raw).to_bytes(2) + raw
    segment = b"Photoshop 3.0\08BIM\4\4\0\0" + len(record).to_bytes(4) + record
    IMAGE.save("iptc.jpg", extra=b"\xff\xed" + (len(segment) + 2).to_bytes(2) + segment)
    IMAGE.save("late.png")
    content, chunk = Path("late.png").read_bytes(), b"iTXtTitle" + bytes(5) + raw
    late = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    Path("late.png").write_bytes(content[:-12] + late + content[-12:])
    upscale(source, "-o", f"big.{suffix}")
    assert title_of(f"big.{suffix}") == TITLE
    assert suffix != "png" or Image.open("big.png").text["Title"] == TITLE


@pytest.mark.parametrize(("description", "is_kept"), [("A cat", True), ("Scanner ID = 7", False), ("<OME/>", False)])
def test_a_tiffs_description_is_kept_unless_a_device_wrote_it(upscale, description, is_kept):
    tifffile.imwrite("a.tif", noise(4, 4), description=description, metadata=None)
    upscale("a.tif", "-o", "big.tif")
    assert Image.open("big.tif").getexif().get(Base.ImageDescription) == (description if is_kept else None)


@pytest.mark.parametrize("field", ["description", "title", "xmp"])
@pytest.mark.parametrize(
    ("caption", "is_kept"),
    [
        *((text, False) for text in ("SONY DSC", "OLYMPUS DIGITAL CAMERA", r"DCIM\100GOPRO\GOPR0042.JPG")),
        *((text, False) for text in ("APPLE", "Shot on iPhone 15", '{"Latitude": 48.1}', "serial=7; lat=48.1")),
        *((text, True) for text in ("Apple pie", "We <3 {this} cat")),
    ],
)
def test_a_caption_that_a_device_wrote_is_dropped(field, caption, is_kept):
    image, exif = IMAGE.copy(), Image.Exif()
    exif.update({Base.Make: "Apple Inc.", Base.Model: "iPhone 15"})
    if field == "xmp":
        image.info["xmp"] = XMP.replace(TITLE.encode(), escape(caption).encode())
    elif field == "title":
        exif[Base.XPTitle] = caption.encode("utf-16-le")
    else:
        exif[Base.ImageDescription] = caption
    image.info["exif"] = exif.tobytes()
    for keep in False, True:
        info = upscale_image(image, filter_net(), keep_metadata=keep).info
        stored = (info.get("exif", b"").replace(b"\0", b"") + info.get("xmp", b"")).decode("latin-1")
        assert (caption in stored) == (is_kept or keep)


def test_the_author_is_found_in_the_exif_that_imagemagick_puts_in_png_text(upscale):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({Base.Artist: "Ann", Base.Model: "SECRET"})
    text.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes()):8}\n{exif.tobytes().hex()}\n")
    IMAGE.save("a.png", pnginfo=text)
    upscale("a.png", "-o", "big.png")
    assert dict(Image.open("big.png").getexif()) == {Base.Artist: "Ann"}


@pytest.mark.parametrize("flags", [(), ("--keep-metadata",)])
def test_xmp_with_entities_or_errors_is_dropped(upscale, flags):
    Path("private.txt").write_text("SECRET")
    laughs = "".join(f'<!ENTITY e{n} "{f"&e{n + 1};" * 10}">' for n in range(9)) + '<!ENTITY e9 "SECRET">'
    body = XMP[XMP.index(b"<x:xmpmeta") :].replace(b"Katze", b"&e0;")
    cases = [f"<!DOCTYPE x [{each}]>".encode() + body for each in (laughs, '<!ENTITY e0 SYSTEM "private.txt">')]
    for index, xmp in enumerate([*cases, XMP[:400], b"<a>" * 5000 + b"</a>" * 5000, b"\xff\xfe\0"]):
        upscale(save("a.webp", xmp), "-o", f"{index}.png", *flags)
        assert "xmp" not in Image.open(f"{index}.png").info and b"SECRET" not in Path(f"{index}.png").read_bytes()


def test_metadata_too_long_for_a_jpeg_is_refused_before_the_network_runs(upscale):
    source = save("a.webp", XMP.replace(b"pets", b"pets" * 20_000))
    assert "JPEG cannot hold this much metadata" in upscale(source, "-o", "big.jpg", fails=True)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_a_result_is_recognised_whatever_its_title_and_source(upscale, suffix):
    upscale(save("a.webp", XMP.replace(b"Zo", b"mat_arch: Zo")), "-o", "b.webp", "--keep-metadata")
    upscale("b.webp", "-o", f"c.{suffix}", "--keep-metadata")
    assert "1 there already" in upscale("b.webp", "-o", f"c.{suffix}", "--keep-metadata")
