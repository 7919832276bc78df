"""Converts a table's cells, as Arrow arrays, to numbers and ids."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from envs.datasets.logs import MISSING_ID
from envs.datasets.validation import LocationFormatter

Cells: TypeAlias = pa.Array | pa.ChunkedArray

PADDING = ' \t\xa0"'
MISSING_WORDS = ("", "nan", "na", "n/a", "#n/a", "null", "none")
TRUE_WORDS = ("true", "yes", "on", "y", "t", "1")
FALSE_WORDS = ("false", "no", "off", "n", "f", "0")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
GROUP_SEPARATORS = " '’\xa0\u202f"  # With whichever of the point and the comma is not the decimal mark.
MARK_SAMPLE_SIZE = 2000  # Cells of each column in which the decimal mark is looked for.


def is_text(cells: Cells) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def to_mask(booleans: Cells) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def match_pattern(cells: Cells, pattern: str) -> np.ndarray:
    return to_mask(pc.match_substring_regex(cells, pattern))


def is_in(cells: Cells, texts: Sequence[str]) -> np.ndarray:
    return to_mask(pc.is_in(cells, pa.array(texts, cells.type)))


def sample_cells(cells: Cells, max_count: int) -> Cells:
    return cells.take(np.arange(0, len(cells), len(cells) // max_count + 1))


def decode_cells(cells: Cells) -> Cells:
    """The cells with categories spelt out, in a type that Arrow's functions accept."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_string_view(cells.type) or pa.types.is_null(cells.type):
        return cells.cast(pa.large_string())
    return cells.cast(pa.float64()) if pa.types.is_decimal(cells.type) else cells


def trim_text(cells: Cells) -> Cells:
    """The cells without padding, and null where they are blank."""
    trimmed = pc.utf8_trim(cells, PADDING)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def normalize_text(cells: Cells, missing_texts: Sequence[str] = ()) -> Cells:
    """Trimmed lower-case text, with null for a missing value."""
    lowered = pc.utf8_lower(pc.utf8_trim(cells.cast(pa.large_string()), PADDING))
    missing_words = [*MISSING_WORDS, *(text.strip().lower() for text in missing_texts)]
    return pc.if_else(is_in(lowered, missing_words), None, lowered)


def check_cells(
    name: str, cells: Cells, is_valid: np.ndarray, format_location: LocationFormatter, expected: str
) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise ValueError(f"'{name}' has {cells[row].as_py()!r:.60} in {format_location(row)}; expected {expected}")


def get_other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def create_ambiguous_pattern(mark: str) -> str:
    """Matches a number such as 1,234, in which `mark` could be the decimal mark or a thousands separator."""
    return rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"


def shows_decimal_mark(sample: Cells, mark: str) -> bool:
    """Whether a cell such as 0,5 or 1.234,5 or 1.234.567 leaves only `mark` as the decimal mark."""
    other = get_other_mark(mark)
    has_fraction = match_pattern(sample, rf"^[-+]?[\d{other}{GROUP_SEPARATORS}]*[{mark}]\d+([eE][-+]?\d+)?$")
    has_groups = match_pattern(sample, rf"^[-+]?\d{{1,3}}([{other}]\d{{3}}){{2,}}$")
    return bool(np.any(has_fraction & ~match_pattern(sample, create_ambiguous_pattern(mark)) | has_groups))


def detect_decimal_mark(columns: Iterable[Cells]) -> str | None:
    samples = [sample_cells(cells, MARK_SAMPLE_SIZE).cast(pa.large_string()) for cells in columns]
    chunks = [chunk for sample in samples for chunk in getattr(sample, "chunks", [sample])]
    if not chunks:
        return None
    sample = pc.utf8_trim(pa.concat_arrays(chunks), PADDING)
    return next((mark for mark in ",." if shows_decimal_mark(sample, mark)), None)


def check_mark_is_unambiguous(name: str, cells: Cells, mark: str, format_location: LocationFormatter) -> None:
    is_ambiguous = match_pattern(trim_text(cells), create_ambiguous_pattern(mark))
    expected = f'a clear number, but "{mark}" may mark decimals or thousands; set decimal = "." or "," in a TOML file'
    check_cells(name, cells, ~is_ambiguous, format_location, expected)


def try_cast_numbers(cells: Cells) -> np.ndarray | None:
    """Integers if every cell is one, or else floats with NaN for a null, or None if a cell is not a plain number."""
    for number_type in (pa.int64(), pa.float64()):
        try:
            cells[:100].cast(number_type)  # Arrow is slow to fail on a long column.
            return cells.cast(number_type).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            continue
    return None


def try_cast_plain_numbers(cells: Cells, decimal_mark: str) -> np.ndarray | None:
    """The fast path, for a column with no padding, words or thousands separators."""
    if decimal_mark == ".":
        return try_cast_numbers(cells)
    if pc.any(pc.match_substring(cells, ".")).as_py():
        return None
    return try_cast_numbers(pc.replace_substring(cells, ",", "."))


def remove_group_separators(text: Cells, decimal_mark: str) -> Cells:
    separators = f"[{get_other_mark(decimal_mark)}{GROUP_SEPARATORS}]"
    is_grouped = match_pattern(
        text, rf"^[-+]?[1-9]\d{{0,2}}({separators}\d{{2,3}})*{separators}\d{{3}}([{decimal_mark}]\d*)?$"
    )
    return pc.if_else(is_grouped, pc.replace_substring_regex(text, separators, ""), text) if is_grouped.any() else text


def parse_numbers(
    name: str, cells: Cells, decimal_mark: str, missing_texts: Sequence[str], format_location: LocationFormatter
) -> np.ndarray:
    """Text as numbers, with NaN for a missing value. Words such as ON and OFF are 1 and 0."""
    numbers = try_cast_plain_numbers(cells, decimal_mark)
    if numbers is not None:
        return numbers
    text = normalize_text(cells, missing_texts)
    is_missing = to_mask(text.is_null())
    is_true = is_in(text, TRUE_WORDS)
    is_word = is_true | is_in(text, FALSE_WORDS)
    if np.all(is_word | is_missing):
        return np.where(is_missing, np.nan, is_true)
    text = remove_group_separators(pc.replace_substring(text, "\N{MINUS SIGN}", "-"), decimal_mark)
    is_number = match_pattern(text, NUMBER.replace(r"\.", f"[{decimal_mark}]"))
    if is_word.sum() > is_number.sum():
        check_cells(name, cells, is_word | is_missing, format_location, "true, false, on, off, yes, no, 1 or 0")
    expected = f"a number such as -1234{decimal_mark}5; if it stands for a missing sample, list it in missing_values"
    check_cells(name, cells, is_number | is_missing, format_location, expected)
    text = pc.replace_substring(text, ",", ".")
    numbers = try_cast_numbers(text)
    assert numbers is not None
    return numbers


def unpack_lists(name: str, cells: Cells, format_location: LocationFormatter) -> np.ndarray:
    """A column that holds a list in each row, as a matrix with NaN in place of a null list."""
    is_present = to_mask(cells.is_valid())
    if not is_present.any():
        return np.full(len(cells), np.nan)
    sizes = pc.list_value_length(cells).fill_null(0).to_numpy()
    width = sizes[is_present.argmax()]
    check_cells(name, cells, (sizes == width) | ~is_present, format_location, f"a list of {width} numbers")
    present = pc.list_flatten(cells).to_numpy(zero_copy_only=False).reshape(is_present.sum(), width)
    if is_present.all() or present.dtype.kind not in "biuf":
        return present
    matrix = np.full((len(cells), width), np.nan, np.result_type(present, np.float32))
    matrix[is_present] = present
    return matrix


def compare_text(cells: Cells, text: str, missing_texts: Sequence[str]) -> np.ndarray:
    """Whether each cell is `text`, in any letter case. A missing value equals ''."""
    expected = normalize_text(pa.array([text]), missing_texts).fill_null("")[0]
    return to_mask(pc.equal(normalize_text(cells, missing_texts).fill_null(""), expected))


def from_numpy(values: np.ndarray) -> pa.Array:
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), from_pandas=True)


def rank_ids(cells: Cells) -> np.ndarray:
    """Ids of any type as 0, 1, 2, … in sorted order. Shorter text sorts first, so run-9 precedes run-10."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage  # A UUID's storage is its bytes.
    if is_text(cells):
        cells = trim_text(cells)
    elif pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    encoded = pc.dictionary_encode(cells)
    keys = {"id": encoded.dictionary}
    if is_text(cells):
        keys = {"length": pc.utf8_length(encoded.dictionary)} | keys
    order = pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]).to_numpy()
    ranks = np.append(np.argsort(order), MISSING_ID)
    return ranks[encoded.indices.fill_null(len(order)).to_numpy()]


def combine_ids(columns: list[np.ndarray]) -> np.ndarray:
    """One rank for each combination of several columns' ranks."""
    if len(columns) == 1:
        return columns[0]
    matrix = np.column_stack(columns)
    ranks = np.unique(matrix, axis=0, return_inverse=True)[1].ravel()
    return np.where((matrix == MISSING_ID).any(axis=1), MISSING_ID, ranks)
