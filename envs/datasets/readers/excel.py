"""Reads the sheet of an .xlsx workbook that holds the log."""

import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from envs.datasets.fields import format_names
from envs.datasets.memory import check_memory
from envs.datasets.readers import headers
from envs.datasets.readers.tables import Table, create_table
from envs.datasets.settings import Settings


def read_sheets(path: Path) -> dict[str, pd.DataFrame]:
    """Every cell as text, by sheet name."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_memory(path.name, sum(member.file_size for member in archive.infolist()) // 4)
        return pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine")
    except (zipfile.BadZipFile, CalamineError) as error:
        raise ValueError(f"the file is cut off, damaged or not .xlsx ({error})") from error


def score_rows(sheet: pd.DataFrame, settings: Settings) -> list[int]:
    score_row = headers.create_row_scorer(settings)
    return [score_row(row) for row in sheet.head(headers.MAX_TITLE_ROWS).to_numpy().tolist()]


def choose_sheet(sheets: dict[str, pd.DataFrame], settings: Settings) -> pd.DataFrame:
    if settings.sheet is not None:
        if settings.sheet not in sheets:
            raise ValueError(f"no sheet is named '{settings.sheet}'; the workbook has {format_names(sheets)}")
        return sheets[settings.sheet]
    scores = {name: max(score_rows(sheet, settings), default=-1) for name, sheet in sheets.items()}
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best_names) > 1:
        raise ValueError(f"the sheets {format_names(best_names)} could each hold the log; set `sheet` in a TOML file")
    return sheets[best_names[0]]


def open_table(path: Path, settings: Settings) -> Table:
    sheet = choose_sheet(read_sheets(path), settings)
    scores = score_rows(sheet, settings)
    if not scores:
        raise ValueError("the file has no rows")
    header_index = scores.index(max(scores))
    body = sheet.iloc[header_index + 1 :]
    titles = headers.create_titles(sheet.iloc[header_index].tolist())
    table, rows = headers.select_data_rows(pa.table([pa.array(body[key], pa.string()) for key in body], titles))
    first_row_number = header_index + 2
    return create_table(table, lambda row: f"row {first_row_number + rows[row]}")
