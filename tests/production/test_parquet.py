import ml_dtypes
import numpy as np
import pytest

from tensorkiln.cli import parquet

read_table = pytest.importorskip("pyarrow.parquet").read_table


def test_rows_of_changing_shapes_and_narrow_types_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 2)
    rows = [
        {
            "file": f"ö{count}",
            "boxes": np.arange(count * 4, dtype=np.float16).reshape(1, count, 4),
            "count": np.array(count),
            "score": np.full(2, count / 2, ml_dtypes.bfloat16),
            "label": np.array(["é", "b"]),
        }
        for count in (3, 0, 0, 0, 1)
    ]
    file = parquet.ParquetRows(tmp_path / "rows")
    for row in rows:
        file.add(row)
    file.close()
    expected = [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]
    assert read_table(tmp_path / "rows").to_pylist() == expected


def test_no_rows_give_an_empty_table(tmp_path):
    parquet.ParquetRows(tmp_path / "rows").close()
    assert read_table(tmp_path / "rows").num_rows == 0
