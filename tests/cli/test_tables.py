import pandas as pd

from daskstack.cli import demo_data
from daskstack.cli.printing import print_tables


def test_wide_table_is_split_without_truncating_values(capsys):
    columns = {f"metrics number {n}": [1000.5 + n, None] for n in range(12)}
    print_tables(pd.DataFrame(columns, pd.Index(["[bold]a", "b\x1b[2J"], name="model")))
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert all(f"1,{n:03}.5" in out for n in range(12))
    assert out.count("[bold]a") == out.count("b\\x1b[2J") == 4


def test_plan_prints_folds_and_models_within_80_columns(cli, tmp_path):
    demo_data.write_deliveries(tmp_path, 500, file_count=1, seed=1)
    status, out, err = cli("plan", tmp_path, "--target", "minutes", "--cv=2", "--model=shallow")
    assert status == 0 and "Using the cluster at" in err
    rows = [line for line in out.splitlines() if "  " in line]
    assert ["1", "250", "250"] in [row.split() for row in rows]
    assert any(row.startswith("shallow") for row in rows) and max(map(len, rows)) <= 80
