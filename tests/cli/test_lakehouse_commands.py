import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import daskstack
from tests.io.lakehouse_tables import DeltaWriter, IcebergWriter


def make_rows(start, stop):
    ids = np.arange(start, stop)
    region, x = np.array(["007", "eu"])[ids % 2], np.sin(ids)
    return pa.table({"id": ids, "region": region, "x": x, "y": x + ids % 2})


@pytest.mark.parametrize("writer_class", [DeltaWriter, IcebergWriter])
def test_commands_read_exactly_the_current_rows(writer_class, cli, tmp_path):
    writer = writer_class(tmp_path, make_rows(0, 100), ["region"])
    model, scores = tmp_path / "model", tmp_path / "scores"
    options = ["--target", "y", "--drop", "id", "--model", "linear", "--cv", 2, "-q"]
    assert cli("fit", writer.url, *options, "--out", model)[0] == 0
    stack = daskstack.load(model)
    predict = ["predict", model, writer.url, "--keep", "id", "--out", scores, "-q"]

    def check_scores(start, stop):
        status, output, error = cli(*predict, "--overwrite", "--json")
        assert status == 0, error
        assert json.loads(output)["snapshot"]["id"] == writer.snapshot_id
        table = pq.read_table(scores).sort_by("id")
        assert table["id"].to_pylist() == list(range(start, stop))
        np.testing.assert_allclose(table["prediction"], stack.predict(make_rows(start, stop)))

    writer.overwrite(make_rows(100, 200))
    check_scores(100, 200)
    writer.delete("id < 130")
    check_scores(130, 200)
    writer.append(make_rows(200, 220))
    writer.compact()
    check_scores(130, 220)

    scored_id = writer.snapshot_id
    status, output, _ = cli(*predict)
    assert status == 0 and "nothing was left" in output and f"snapshot {scored_id}" in output
    writer.delete("id < 140")
    status, _, error = cli(*predict)
    assert status != 0 and f"snapshot {scored_id}" in error and "--overwrite" in error
    status, _, error = cli("predict", model, writer.url, "--out", f"{writer.url}/scores")
    assert status != 0 and "inside the input" in error
