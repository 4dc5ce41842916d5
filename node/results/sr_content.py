"""SR content items.

They are plain data sets. Most of their elements recur, so pydicom encodes each such element once,
and items share the raw result: building and writing an item then takes a quarter of the time.
"""

import functools
from collections.abc import Iterable
from typing import Any

import highdicom as hd
from pydicom import DataElement, Dataset
from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import data_element_generator
from pydicom.filewriter import write_data_element
from pydicom.sr.coding import Code

from node.results import codes
from node.results.header import UTF8_CHARACTER_SET
from pipelines.findings import Side
from pipelines.formatting import replace_control_characters

CONTAINS, HAS_CONCEPT_MOD, HAS_OBS_CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"

_ENCODINGS = convert_encodings(UTF8_CHARACTER_SET)


def declare_encoding(dataset: Dataset) -> Dataset:
    """Declare the encoding of the raw elements in `dataset`, so that pydicom writes them as is.

    It then also skips its search for ambiguous VRs, which it repeats at each level of nesting.
    """
    dataset.set_original_encoding(False, True, _ENCODINGS)
    return dataset


def build_dataset(*shared_elements: RawDataElement, **attributes: Any) -> Dataset:
    elements: list[DataElement | RawDataElement] = [*shared_elements]
    elements += [_create_element(keyword, value) for keyword, value in attributes.items()]
    return declare_encoding(
        Dataset({element.tag: element for element in elements}, parent_encoding=_ENCODINGS)
    )


def _create_element(keyword: str, value: Any) -> DataElement:
    tag = keyword_dict[keyword]
    return DataElement(tag, dictionary_VR(tag), value)


def _encode_element(keyword: str, value: Any) -> RawDataElement:
    buffer = DicomBytesIO()
    buffer.is_implicit_VR, buffer.is_little_endian = False, True
    write_data_element(buffer, _create_element(keyword, value), UTF8_CHARACTER_SET)
    buffer.seek(0)
    element = next(data_element_generator(buffer.parent, False, True))  # type: ignore[arg-type]
    assert isinstance(element, RawDataElement)
    return element


_encode_constant = functools.lru_cache(maxsize=128)(_encode_element)


@functools.lru_cache(maxsize=1024)
def _encode_code_fields(keyword: str, value: str, scheme: str, meaning: str) -> RawDataElement:
    return _encode_element(keyword, [hd.sr.CodedConcept(value, scheme, meaning)])


def _encode_code(keyword: str, code: Code) -> RawDataElement:
    # Codes with different meanings compare equal, so a `Code` cannot be the cache key.
    return _encode_code_fields(keyword, code.value, code.scheme_designator, code.meaning)


def build_item(
    value_type: str, name: Code, relationship: str, *elements: RawDataElement, **attributes: Any
) -> Dataset:
    return build_dataset(
        _encode_constant("RelationshipType", relationship),
        _encode_constant("ValueType", value_type),
        _encode_code("ConceptNameCodeSequence", name),
        *elements,
        **attributes,
    )


def build_container_item(
    name: Code, items: Iterable[Dataset], template: str | None = None
) -> Dataset:
    # In a continuous container, OHIF shows numbers without their names.
    continuity = _encode_constant("ContinuityOfContent", "SEPARATE")
    item = build_item("CONTAINER", name, CONTAINS, continuity, ContentSequence=list(items))
    if template:
        item.ContentTemplateSequence = [
            build_dataset(MappingResource="DCMR", TemplateIdentifier=template)
        ]
    return item


def build_text_item(code: str, label: str, value: str) -> Dataset:
    text = replace_control_characters(value).strip() or "-"
    return build_item("TEXT", codes.create_private_code(code, label), CONTAINS, TextValue=text)


def build_code_item(name: Code, value: Code, relationship: str = CONTAINS) -> Dataset:
    return build_item("CODE", name, relationship, _encode_code("ConceptCodeSequence", value))


def build_num_item(
    name: Code, value: float, unit: str, modifiers: Iterable[Dataset] = ()
) -> Dataset:
    measured_value = build_dataset(
        _encode_code("MeasurementUnitsCodeSequence", codes.get_unit_code(unit)),
        NumericValue=f"{value:.10g}",
        FloatingPointValue=float(value),
    )
    item = build_item("NUM", name, CONTAINS, MeasuredValueSequence=[measured_value])
    if modifiers := list(modifiers):
        item.ContentSequence = modifiers
    return item


def add_laterality(item: Dataset, side: Side | None) -> Dataset:
    if side:
        laterality = Code("272741003", "SCT", "Laterality"), codes.LATERALITY_CODES[side]
        item.ContentSequence = [build_code_item(*laterality, HAS_CONCEPT_MOD)]
    return item


def build_sop_reference(sop_class_uid: str, sop_instance_uid: str, **attributes: Any) -> Dataset:
    sop_class = _encode_constant("ReferencedSOPClassUID", sop_class_uid)
    return build_dataset(sop_class, ReferencedSOPInstanceUID=sop_instance_uid, **attributes)
