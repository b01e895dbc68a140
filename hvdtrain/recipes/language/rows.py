"""Find a language model's data files, and read their rows one at a time."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdtrain import UsageError
from hvdtrain.data.formats.finding import File
from hvdtrain.data.formats.records import JSON, TABLES, MissingColumnError, read_json, read_records
from hvdtrain.data.formats.text_files import suffix
from hvdtrain.recipes.extras import optional
from hvdtrain.text import some

log = logging.getLogger(__name__)

ROWS = (*TABLES, ".parquet", ".arrow")
# A document may be a whole book on one line.
LONGEST_LINE = 2**26
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?)\.json|cache-\w+\.arrow|.*\.(idx|pkl)", re.I
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val|valid|validation)(?![a-z])", re.I)
_BATCH = 256


def data_files(files: list[File], suffixes: Sequence[str]) -> list[File]:
    """Choose among the files of a folder or glob. A saved `datasets` folder has Arrow files."""
    if marker := next((file for file in files if file.name == "dataset_dict.json"), None):
        folder = str(marker).rpartition("/")[0] or "."
        raise UsageError(f"{folder} holds several splits. Name one, as in {folder}/train.")
    if state := next((file for file in files if file.name == "state.json"), None):
        files = _of_saved_dataset(state, files)
    files = [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    chosen = [file for file in files if suffix(file.name) in suffixes]
    if others := [file for file in files if suffix(file.name) not in suffixes]:
        log.warning(
            f"Files that do not end in one of {' '.join(suffixes)} are not read: {some(others, 3)}."
        )
    splits = {word.lower() == "train": f for f in chosen for word in _SPLIT.findall(f.name)[-1:]}
    if len(splits) > 1:
        raise UsageError(
            f"{splits[True]} and {splits[False]} seem to be of different splits. Give a glob that "
            "matches one split's files, or list the files."
        )
    return chosen


def _of_saved_dataset(state: File, files: list[File]) -> list[File]:
    """Saving again leaves the files of the earlier dataset in the folder."""
    content = state.read_bytes() if isinstance(state, Path) else state.read(0, state.size)
    try:
        listed = [each["filename"] for each in json.loads(content)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return files
    folder = str(state).removesuffix(state.name)
    own = {file.name: file for file in files if str(file) == folder + file.name}
    if absent := [name for name in listed if name not in own]:
        raise UsageError(f"{state} lists {some(absent, 3)}, which the folder lacks. Copy it again.")
    others = [file for file in files if str(file) != folder + file.name]
    state = next((file for file in others if file.name == state.name), state)
    rest = _of_saved_dataset(state, others) if state in others else others
    return [*(own[name] for name in listed), *rest]


def read_rows(
    file: Path, forms: Sequence[Sequence[str]], encoding: str | None, only_those: bool = False
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line or number. A CSV file must have the columns of one of `forms`.

    With `only_those`, a Parquet file's other columns are not read.
    """
    kind = suffix(file)
    if kind in JSON:
        for unit, number, row in read_json(file, encoding, longest=LONGEST_LINE):
            if not isinstance(row, dict):
                keys = " and ".join(forms[0])
                raise UsageError(
                    f"{file}, {unit} {number}, is not an object with {keys}. Correct or remove it."
                )
            yield number, row
    elif kind in TABLES:
        yield from _table_rows(file, forms, encoding)
    elif kind in ROWS:
        wanted = {name for form in forms for name in form} if only_those else set()
        yield from enumerate(_arrow_rows(file, wanted), 1)
    else:
        raise UsageError(f"{file} does not end in one of {' '.join(ROWS)}. Convert or rename it.")


def _table_rows(
    file: Path, forms: Sequence[Sequence[str]], encoding: str | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    errors = []
    for columns in forms:
        try:
            for number, values in read_records(file, columns, encoding):
                yield number, dict(zip(columns, values, strict=True))
            return
        except MissingColumnError as error:
            errors.append(error)
    choices = "; or ".join(" and ".join(columns) for columns in forms)
    raise UsageError(f"{file} needs a header with the columns {choices}.") from errors[0]


def _arrow_rows(file: Path, wanted: set[str]) -> Iterator[dict[str, Any]]:
    arrow = optional("pyarrow", "language")
    try:
        with arrow.OSFile(str(file)) as stream:
            if suffix(file) == ".parquet":
                table = optional("pyarrow.parquet", "language").ParquetFile(
                    stream, pre_buffer=False, buffer_size=2**20
                )
                columns = [name for name in table.schema_arrow.names if name in wanted]
                batches = table.iter_batches(_BATCH, columns=columns or None)
            elif stream.read_at(6, 0) == b"ARROW1":
                reader = arrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stream.seek(0)
                batches = arrow.ipc.open_stream(stream)
            for batch in batches:
                for start in range(0, len(batch), _BATCH):
                    rows, kind = batch.slice(start, _BATCH).to_pylist(), arrow.struct(batch.schema)
                    yield from (_plain(row, kind, keep_nulls=True) for row in rows)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(
            f"{file} cannot be read as {suffix(file)[1:].title()} ({error}). Copy it again; in a "
            "Git clone, run git lfs pull."
        ) from error


def _plain(value: Any, kind: Any, keep_nulls: bool = False) -> Any:
    """Undo how Arrow holds JSON: every object gets each key that any has, or is kept as text."""
    if isinstance(value, dict):
        fields = (each for each in kind if keep_nulls or value[each.name] is not None)
        return {each.name: _plain(value[each.name], each.type) for each in fields}
    if isinstance(value, list) and hasattr(kind, "value_type") and value:
        is_flat = isinstance(value[0], int | float)
        return value if is_flat else [_plain(item, kind.value_type) for item in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json else value
