"""XMP packets: reading the credits and settings, and building the output's packet."""

import json
import re
from collections.abc import Iterator, Mapping
from xml.dom import minidom
from xml.parsers.expat import ExpatError
from xml.sax.saxutils import escape

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_DUBLIN_CORE = "http://purl.org/dc/elements/1.1/"
_EXIF = "http://ns.adobe.com/exif/1.0/"
_FIRMFLOW = "urn:firmflow:xmp:1/"
_EMPTY_PACKET = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF}"/></x:xmpmeta>'
# Drones and phones store the position in their own namespaces too. DJI spells it "Longtitude".
_POSITION_PROPERTY = re.compile(r"latitude|longt?itude|coordinates", re.IGNORECASE)
_LOCATION_PROPERTY = re.compile(rf"gps|altitude|{_POSITION_PROPERTY.pattern}", re.IGNORECASE)
# These describe the source file's pixels, or point to data that is not copied: thumbnails, gain maps, depth
# maps and video. Camera Raw's settings would be applied to the output a second time.
_STALE_PROPERTY = re.compile(
    r"http://ns\.adobe\.com/(hdr-gain-map|camera-raw-settings|xmp/note)/"
    r"|http://ns\.google\.com/photos/1\.0/(container|camera|image|depthmap)/"
    r"|http://ns\.adobe\.com/tiff/1\.0/(Orientation|Image(Width|Length)|[XY]?Resolution|BitsPerSample)"
    r"|http://ns\.adobe\.com/exif/1\.0/Pixel[XY]Dimension"
    r"|http://ns\.adobe\.com/xap/1\.0/Thumbnails"
)
_INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def read_credits(packet: bytes | None) -> tuple[str | None, str | None]:
    """Return the author (dc:creator) and the copyright notice (dc:rights)."""
    root = _parse_packet(packet)
    rights = _read_values(root, "rights")
    return "; ".join(_read_values(root, "creator")) or None, rights[0] if rights else None


def read_settings(packet: bytes | None) -> dict[str, object]:
    """Return the `settings` that `build_packet` stored, or an empty dict."""
    try:
        return dict(json.loads(_read_values(_parse_packet(packet), "Settings", _FIRMFLOW)[0]))
    except IndexError, TypeError, ValueError:
        return {}


def has_position(packet: bytes | None) -> bool:
    return any(_POSITION_PROPERTY.search(node.localName or "") for node in _walk_nodes(_parse_packet(packet)))


def build_packet(
    packet: bytes | None,
    *,
    author: str | None,
    copyright_notice: str | None,
    keep_location: bool,
    gps_properties: Mapping[str, str],
    settings: Mapping[str, object],
) -> bytes | None:
    """Return `packet` without stale properties and with the given ones, or None if the result is empty.

    `gps_properties` are in the EXIF namespace. A property that `packet` already has is not replaced, except
    for the settings of a previous run.
    """
    root = _parse_packet(packet)
    for node in list(_walk_nodes(root)):
        if (
            node.namespaceURI == _FIRMFLOW
            or _STALE_PROPERTY.match(f"{node.namespaceURI}{node.localName}")
            or (not keep_location and _LOCATION_PROPERTY.search(node.localName or ""))
        ):
            _remove_node(node)
    existing = {(node.namespaceURI, node.localName) for node in _walk_nodes(root)}
    elements = [
        f"<exif:{name}>{value}</exif:{name}>"
        for name, value in gps_properties.items()
        if (_EXIF, name) not in existing
    ]
    if author and (_DUBLIN_CORE, "creator") not in existing:
        elements.append(f"<dc:creator><rdf:Seq><rdf:li>{escape(author)}</rdf:li></rdf:Seq></dc:creator>")
    if copyright_notice and (_DUBLIN_CORE, "rights") not in existing:
        item = f'<rdf:li xml:lang="x-default">{escape(copyright_notice)}</rdf:li>'
        elements.append(f"<dc:rights><rdf:Alt>{item}</rdf:Alt></dc:rights>")
    if settings:
        elements.append(f"<firmflow:Settings>{escape(json.dumps(dict(settings)))}</firmflow:Settings>")
    if elements:
        description = (
            f'<rdf:Description rdf:about="" xmlns:rdf="{_RDF}" xmlns:dc="{_DUBLIN_CORE}" xmlns:exif="{_EXIF}" '
            f'xmlns:firmflow="{_FIRMFLOW}">{"".join(elements)}</rdf:Description>'
        )
        root.appendChild(
            minidom.parseString(_INVALID_XML_CHARACTER.sub("", description)).getElementsByTagName("*")[0]
        )
    if not root.hasChildNodes() or root.ownerDocument is None:
        return None
    body = root.ownerDocument.getElementsByTagName("*")[0].toxml()
    return f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{body}<?xpacket end="w"?>'.encode()


def _parse_packet(packet: bytes | None) -> minidom.Element:
    """Return the rdf:RDF element. A malformed packet counts as empty, since its GPS data cannot be removed."""
    try:
        document = minidom.parseString((packet or b"").strip(b"\0 \r\n") or _EMPTY_PACKET)
        return document.getElementsByTagNameNS(_RDF, "RDF")[0]
    except ExpatError, LookupError, ValueError:
        return _parse_packet(None)


def _walk_nodes(root: minidom.Element) -> Iterator[minidom.Element | minidom.Attr]:
    """Yield every element and attribute but the namespace declarations. A property can be either."""
    for element in root.getElementsByTagName("*"):
        yield element
        yield from (attribute for attribute in element.attributes.values() if attribute.prefix != "xmlns")


def _remove_node(node: minidom.Element | minidom.Attr) -> None:
    if isinstance(node, minidom.Attr):
        if node.ownerElement is not None:
            node.ownerElement.removeAttributeNode(node)
    elif isinstance(node.parentNode, minidom.Element):
        node.parentNode.removeChild(node)


def _read_values(root: minidom.Element, name: str, namespace: str = _DUBLIN_CORE) -> list[str]:
    """Return the non-empty values of the property `name`, which is a string or an array."""
    nodes = [node for node in _walk_nodes(root) if (node.namespaceURI, node.localName) == (namespace, name)]
    values = []
    for node in nodes:
        if isinstance(node, minidom.Attr):
            values.append(node.value)
        else:
            items = node.getElementsByTagNameNS(_RDF, "li") or [node]
            values += ["".join(child.nodeValue or "" for child in item.childNodes) for item in items]
    return [value.strip() for value in values if value.strip()]
