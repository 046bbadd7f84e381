"""Run each notebook, and check its plots and the results that its text states."""

import textwrap
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

# Appended to each notebook as a final cell, so that they can use its variables.
ASSERTIONS = {
    "1-why-out-of-fold": """
        optimism = {n: rmse(y_train, out_of_fold[n]) / rmse(y_train, in_sample[n]) for n in models}
        assert 2.5 < optimism["forest"] < 3 and optimism["ridge"] < 1.05, optimism
        assert errors.idxmin() == "combined out of fold", errors
        assert errors["combined in sample"] > errors["forest"], errors
        assert weights.loc["forest", "in sample"] > 1, weights
        assert weights.loc["neighbours", "out of fold"] > 0.2, weights
    """,
    "2-classification": """
        assert losses["quadratic combiner"] < 0.97 * losses["probabilities"], losses
        assert losses["probabilities"] < 0.97 * losses["labels"], losses
        assert abs(losses["blended"] / losses["probabilities"] - 1) < 0.01, losses
        assert len(np.unique(stacks["labels"].predict_proba(test)[:, 1].round(9))) == 4
    """,
    "3-grouped-folds": """
        leaky, grouped = errors.loc["shuffled rows"], errors.loc["grouped rows"]
        assert leaky["leaderboard"] < 0.5 * leaky["new patients"], errors
        assert abs(grouped["leaderboard"] / grouped["new patients"] - 1) < 0.1, errors
        assert grouped["new patients"] < 0.95 * leaky["new patients"], errors
        assert weights.idxmax(axis=1).tolist() == ["trees", "ridge"], weights
        assert (folds == folds[:, :1]).all()
    """,
    "4-parquet-to-scores": """
        first_id = FILE_COUNT * ROWS_PER_FILE
        assert np.array_equal(scores["id"], first_id + np.arange(4 * ROWS_PER_FILE))
        error = np.sqrt(np.mean((scores["prediction"] - scores["output"]) ** 2))
        assert abs(error / errors.loc["stack", "held out"] - 1) < 0.02, (error, errors)
        assert errors["new files"].idxmin() == "stack", errors
        assert stack.leaderboard_.loc["stack", "folds"] < 5
    """,
    "5-claims-to-reason-codes": """
        assert importances.index[0] == "color" and importances["color"] < 0.05, importances
        assert abs(explanation.sum() - stack.predict(applicant)[0]) < 1e-9
        assert explanation["age"] > 0 > explanation["region"], explanation
        assert scores["reason_1"].equals(contributions.iloc[:, :-1].abs().idxmax(axis=1))
        assert "bonus_malus" in adverse["reason"].value_counts().index[:2]
    """,
}


def test_every_notebook_has_assertions():
    assert [path.stem for path in NOTEBOOKS] == list(ASSERTIONS)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_its_assertions_pass(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    plot_count = sum("plt.show()" in cell.source for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(ASSERTIONS[path.stem])))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    config = Config({"KernelManager": {"ip": "127.0.0.1"}})

    NotebookClient(notebook, config=config, resources={"metadata": {"path": tmp_path}}).execute()

    nbformat.write(notebook, tmp_path / path.name)  # for debugging
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == plot_count > 0
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
