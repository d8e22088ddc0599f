"""Reading XMP data, and removing from it what identifies a place or a device."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

_META, _RDF = "{adobe:ns:meta/}", "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_DUBLIN_CORE, _ADOBE = "{http://purl.org/dc/elements/1.1/}", "{http://ns.adobe.com/"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# The properties that say nothing of a place or a device: titles, authorship, rights, ratings, dates and exposure.
_PUBLIC_BY_NAMESPACE = {
    _DUBLIN_CORE: "title description subject creator contributor publisher rights source date language type",
    _ADOBE + "xap/1.0/}": "Rating Label CreateDate ModifyDate MetadataDate",
    _ADOBE + "xap/1.0/rights/}": "Marked Owner UsageTerms WebStatement Certificate",
    _ADOBE + "photoshop/1.0/}": "Headline Credit Source AuthorsPosition CaptionWriter Instructions DateCreated",
    _ADOBE + "exif/1.0/}": "DateTimeOriginal ExposureTime FNumber ISOSpeedRatings ExposureBiasValue FocalLength",
    "{http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/}": "AltTextAccessibility ExtDescrAccessibility Scene SubjectCode",
    "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}": "DigitalSourceType",
    "{http://creativecommons.org/ns#}": "license attributionName attributionURL morePermissions",
    "{http://ns.useplus.org/ldf/xmp/1.0/}": "DataMining",
}
_PUBLIC = {namespace + name for namespace, names in _PUBLIC_BY_NAMESPACE.items() for name in names.split()}
_CAPTIONS = _DUBLIN_CORE + "title", _DUBLIN_CORE + "description"
# The names that start like these describe the input file alone: its size and orientation, and data attached to it.
_OUTDATED = (
    *(_ADOBE + "tiff/1.0/}" + name for name in ("Orientation", "ImageWidth", "ImageLength")),
    *(_ADOBE + name for name in ("exif/1.0/}Pixel", "hdr-gain-map/", "xmp/note/")),
    *("{http://ns.google.com/photos/1.0/" + name for name in ("container/", "camera/}Motion", "camera/}Micro")),
)


def read_xmp(content: bytes | str | None) -> bytes:
    """Return XMP data without what is untrue of an upscaled image, or b"" if it is broken or has a DOCTYPE."""
    return _select(content, lambda name, _: not name.startswith(_OUTDATED))


def public_xmp(content: bytes, is_from_device: Callable[[str], bool]) -> bytes:
    """Return only those XMP properties that are known to identify neither a place nor a device.

    `is_from_device` tells whether a title or description must go too.
    """

    def keep(name: str, text: str) -> bool:
        return name in _PUBLIC and not (name in _CAPTIONS and is_from_device(text))

    return _select(content, keep, drop_nested=True)


def dublin_core_text(content: bytes | str | None, name: str) -> str:
    """Return a property such as "title" as plain text, in its first language, or "" if there is none."""
    root = _parse(content)
    if root is None or (element := root.find(f".//{_DUBLIN_CORE}{name}")) is None:
        return ""
    first = element.find(f"{_RDF}Alt/{_RDF}li")
    return "; ".join(text.strip() for text in (element if first is None else first).itertext() if text.strip())


def with_toolkit(content: bytes, toolkit: str) -> bytes:
    """Return the result of `read_xmp`, which may be empty, with `toolkit` as the program that wrote it."""
    from lxml import etree

    root = _parse(content) if content else _empty_packet()
    root.set(_META + "xmptk", toolkit)
    return etree.tostring(root, encoding="utf-8")


def _parse(content: bytes | str | None) -> Any:
    """Return the root element, or None. Entities are never expanded or fetched."""
    if content:
        from lxml import etree  # Here, because most images have no XMP.

        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        content = content.encode() if isinstance(content, str) else content
        with suppress(etree.XMLSyntaxError):
            root = etree.fromstring(content.strip(b"\0 \r\n"), parser)
            return None if root.getroottree().docinfo.doctype else root
    return None


def _empty_packet() -> Any:
    from lxml import etree

    root = etree.Element(_META + "xmpmeta", nsmap={"x": _META[1:-1]})
    etree.SubElement(root, _RDF + "RDF", nsmap={"rdf": _RDF[1:-1]})
    return root


def _select(content: bytes | str | None, keep: Callable[[str, str], bool], drop_nested: bool = False) -> bytes:
    """Return a new packet with the properties whose name and text pass `keep`, or b"" if there are none.

    With `drop_nested`, a property keeps its text, lists and languages, and loses any fields and qualifiers.
    """
    if (old := _parse(content)) is None:
        return b""
    from lxml import etree

    root = _empty_packet()
    for source in [description for rdf in old.iter(_RDF + "RDF") for description in rdf]:
        attributes = {name: text for name, text in source.items() if keep(name, text) and not name.startswith(_RDF)}
        elements = [element for element in source if keep(element.tag, " ".join(element.itertext()))]
        if attributes or elements:
            target = etree.SubElement(root[0], _RDF + "Description", {_RDF + "about": ""} | attributes, source.nsmap)
            target.extend(elements)
    for element in root.findall("*/*/*") if drop_nested else ():
        for part in list(element.iter()):
            for name in set(part.keys()) - {_LANGUAGE, _RDF + "resource"}:
                del part.attrib[name]
            if part is not element and not part.tag.startswith(_RDF):
                part.getparent().remove(part)
    etree.cleanup_namespaces(root)  # An unused one may name the camera's maker.
    return etree.tostring(root, encoding="utf-8") if len(root[0]) else b""
