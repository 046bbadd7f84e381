import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskstack.errors import DataError, StorageError
from daskstack.persistence.directory import Directory
from daskstack.persistence.output_committer import OutputCommitter
from tests.persistence.crash_injection import kill_at_every_step


def open_committer(output, model=1, parts="abc", overwrite=False, inputs=(), storage_options=None):
    directory = Directory.from_path(output, storage_options)
    return OutputCommitter(directory, {"model": model}, list(parts), overwrite, inputs)


def stage_parts(committer, model=1, indices_to_stage=None):
    indices = committer.find_pending_parts() if indices_to_stage is None else indices_to_stage
    for index in indices:
        table = pa.table({"row": [2 * index, 2 * index + 1], "prediction": [float(model)] * 2})
        pickle.loads(pickle.dumps(committer.get_writer(index)))(table, {"part": index})
    return indices


def run_job(output, model=1, **options):
    """Run a whole job, and return the parts that it had to score."""
    committer = open_committer(output, model, **options)
    if committer.finished_report is not None:
        return None
    scored = stage_parts(committer, model)
    committer.commit_job({"stats": committer.read_part_stats()})
    return scored


def assert_published(output, model, parts=3):
    assert pd.read_parquet(output).to_dict("list") == {
        "row": list(range(2 * parts)),
        "prediction": [model] * 2 * parts,
    }
    manifest = json.loads((output / "_daskstack.json").read_text())
    assert manifest["job"] == {"model": model}
    assert (output / "_SUCCESS").exists()


def publish_columns(output, *columns):
    committer = open_committer(output, parts=map(str, range(len(columns))))
    for index, column in enumerate(columns):
        committer.get_writer(index)(pa.table({"kept.é": column}), {})
    committer.commit_job({})
    (schema,) = {pq.read_schema(file).remove_metadata() for file in output.glob("*.parquet")}
    return schema.types[0], pq.read_table(output)[0].to_pylist()


def test_parts_are_read_in_order_and_a_rerun_does_nothing(tmp_path):
    committer = open_committer(tmp_path, parts="abcdefghijkl")
    stage_parts(committer, indices_to_stage=reversed(range(12)))
    assert not list(tmp_path.rglob("*.parquet"))
    committer.commit_job({"rows": 24})
    assert_published(tmp_path, 1, parts=12)
    assert len(os.listdir(tmp_path)) == 14
    for overwrite in (False, True):
        again = open_committer(tmp_path, parts="abcdefghijkl", overwrite=overwrite)
        assert again.finished_report == {"rows": 24}


def test_rerun_scores_only_missing_and_truncated_parts(tmp_path):
    stage_parts(open_committer(tmp_path), indices_to_stage=[0, 2])
    truncated = next(tmp_path.rglob("*part-00002*"))
    os.truncate(truncated, truncated.stat().st_size - 9)
    with pytest.raises(StorageError, match="2 of 3 parts are missing"):
        open_committer(tmp_path).commit_job({})
    assert run_job(tmp_path) == [1, 2]
    assert open_committer(tmp_path).finished_report == {"stats": [{"part": i} for i in range(3)]}


@pytest.mark.parametrize("corrupt", [os.remove, lambda file: os.truncate(file, 20)])
def test_lost_published_part_is_scored_again(tmp_path, corrupt):
    run_job(tmp_path)
    corrupt(next(tmp_path.glob("part-00001*")))
    assert run_job(tmp_path) == [1]
    assert_published(tmp_path, 1)


@pytest.mark.parametrize(
    ("model", "parts", "scored"), [(2, "abc", [0, 1, 2]), (1, "aXc", [1]), (1, "ba", [0, 1])]
)
def test_staged_parts_are_reused_only_with_equal_keys(tmp_path, model, parts, scored):
    stage_parts(open_committer(tmp_path))
    assert run_job(tmp_path, model, parts=parts) == scored
    assert_published(tmp_path, model, len(parts))
    assert len(os.listdir(tmp_path)) == len(parts) + 2


def test_parts_without_fingerprint_are_never_reused(tmp_path):
    stage_parts(open_committer(tmp_path, parts=["a", None]))
    assert run_job(tmp_path, parts=["a", None]) == [1]
    with pytest.raises(StorageError, match="--overwrite"):
        run_job(tmp_path, parts=["a", None])
    assert 1 in run_job(tmp_path, parts=["a", None], overwrite=True)


def test_previous_scores_remain_until_the_commit(tmp_path):
    run_job(tmp_path)
    with pytest.raises(StorageError, match=r"--overwrite \(overwrite=True in Python\)"):
        open_committer(tmp_path, 2)
    committer = open_committer(tmp_path, 2, parts="ab", overwrite=True)
    stage_parts(committer, 2)
    assert_published(tmp_path, 1)
    committer.abort_job()
    assert len(os.listdir(tmp_path)) == 5
    run_job(tmp_path, 2, parts="ab", overwrite=True)
    assert_published(tmp_path, 2, parts=2)


def test_aborted_job_leaves_no_directory(tmp_path):
    committer = open_committer(tmp_path / "out")
    stage_parts(committer)
    committer.abort_job()
    assert os.listdir(tmp_path) == []


def test_unrecognized_files_require_overwrite_and_are_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match=r"notes\.txt.*--overwrite"):
        open_committer(tmp_path)
    run_job(tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["part-00000.parquet", "day=1/000000_0"])
def test_unrecognized_parquet_is_refused_even_with_overwrite(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"a": [1]}), tmp_path / name)
    with pytest.raises(StorageError, match="read together with the scores"):
        open_committer(tmp_path, overwrite=True)


@pytest.mark.parametrize("source", ["data/out", "data", "data/**/*.parquet", "data/out/x.csv"])
def test_overlap_of_output_and_input_is_refused(tmp_path, source):
    with pytest.raises(StorageError, match="the input"):
        open_committer(tmp_path / "data/out", overwrite=True, inputs=[f"{tmp_path}/{source}"])


def test_hidden_output_inside_the_input_is_not_read_as_input(tmp_path):
    pq.write_table(pa.table({"row": [7]}), tmp_path / "input.parquet")
    run_job(tmp_path / "_scores", inputs=[str(tmp_path)])
    assert_published(tmp_path / "_scores", 1)
    assert pd.read_parquet(tmp_path).to_dict("list") == {"row": [7]}


def test_directory_names_are_not_glob_patterns(tmp_path):
    run_job(tmp_path / "run1")
    run_job(tmp_path / "run[1]", 2)
    run_job(tmp_path / "run[1]", 3, overwrite=True)
    assert_published(tmp_path / "run1", 1)
    assert_published(tmp_path / "run[1]", 3)


@pytest.mark.parametrize(
    ("columns", "expected_type", "values"),
    [
        ([pa.nulls(1), ["x"], pa.nulls(1, pa.float64())], pa.string(), [None, "x", None]),
        ([[1], [2.5], pa.array([], pa.string())], pa.float64(), [1.0, 2.5]),
        ([pa.array([1], pa.int8()), [2**60]], pa.int64(), [1, 2**60]),
        (
            [pa.array(["x"]).dictionary_encode(), pa.array(["y"], pa.large_string())],
            pa.string(),
            ["x", "y"],
        ),
        (
            [pa.array([1000], pa.timestamp("ns", "UTC")), pa.array([1], pa.timestamp("s", "UTC"))],
            pa.timestamp("us", "UTC"),
            [pd.Timestamp(1, unit="us", tz="UTC"), pd.Timestamp(1, unit="s", tz="UTC")],
        ),
        (
            [pa.array([1001], pa.timestamp("ns", "UTC")), pa.array([1], pa.timestamp("s", "UTC"))],
            pa.timestamp("ns", "UTC"),
            [pd.Timestamp(1001, unit="ns", tz="UTC"), pd.Timestamp(1, unit="s", tz="UTC")],
        ),
    ],
)
def test_all_parts_get_one_schema(tmp_path, columns, expected_type, values):
    assert publish_columns(tmp_path, *columns) == (expected_type, values)


@pytest.mark.parametrize(
    "columns", [[[1], ["x"]], [[2**60 + 1], [0.5]], [pa.array([2**62], pa.timestamp("s"))]]
)
def test_unrepresentable_values_are_refused_by_column(tmp_path, columns):
    with pytest.raises(DataError, match=r"kept\.é"):
        publish_columns(tmp_path, *columns)
    assert not (tmp_path / "_SUCCESS").exists()


def test_floats_are_uncompressed_and_large_stats_round_trip(tmp_path):
    committer, stats = open_committer(tmp_path, parts="a"), {"unseen": "x" * 100_000}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(committer.get_writer(0), [pa.table({"p": [0.5] * 99})] * 6, [stats] * 6))
    assert committer.read_part_stats() == [stats]
    committer.commit_job({})
    column = pq.read_metadata(next(tmp_path.glob("*.parquet"))).row_group(0).column(0)
    assert (column.compression, column.has_dictionary_page) == ("UNCOMPRESSED", False)


def test_kill_at_any_step_is_resumed_and_never_reports_success(tmp_path):
    run_job(tmp_path / "old", 1)
    for step in range(40):
        shutil.copytree(tmp_path / "old", tmp_path / str(step))

    def replace_scores(step):
        committer = OutputCommitter(
            Directory.from_path(tmp_path / str(step)), {"model": 2}, ["a", "b"], overwrite=True
        )
        for i in committer.find_pending_parts():
            committer.get_writer(i)(
                pa.table({"row": [2 * i, 2 * i + 1], "prediction": [2.0] * 2}), {}
            )
        committer.commit_job({})

    step_count = kill_at_every_step(replace_scores)
    states, rescored = [], []
    for output in (tmp_path / str(step) for step in range(step_count)):
        state = "committing"
        if (output / "_SUCCESS").exists():
            state = pd.read_parquet(output).prediction[0]
            assert_published(output, state, parts=3 if state == 1 else 2)
        states.append(state)
        if state == "committing":
            other = shutil.copytree(output, tmp_path / f"other-{output.name}")
            assert run_job(other, 3) == [0, 1, 2]
            assert_published(other, 3)
        rescored.append(len(run_job(output, 2, parts="ab", overwrite=True) or ()))
        assert_published(output, 2, parts=2)
        assert len(os.listdir(output)) == 4
    assert list(dict.fromkeys(states)) == [1, "committing", 2]
    assert rescored == sorted(rescored, reverse=True)
    assert rescored[states.index("committing")] == 0


def test_concurrent_runs_of_one_job_both_succeed(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        for output in (tmp_path / str(attempt) for attempt in range(5)):
            list(pool.map(run_job, [output, output]))
            assert_published(output, 1)


def test_commit_does_not_replace_a_concurrently_published_batch(tmp_path):
    slow = open_committer(tmp_path, 1)
    run_job(tmp_path, 2)
    stage_parts(slow, 1)
    with pytest.raises(StorageError, match="--overwrite"):
        slow.commit_job({})
    assert_published(tmp_path, 2)


@pytest.mark.parametrize("call_index", range(10))
def test_concurrent_jobs_without_locks_never_mix_parts(tmp_path, monkeypatch, call_index):
    committer = open_committer(tmp_path, 1, overwrite=True)
    stage_parts(committer, 1)
    calls = []

    def inject_concurrent_job(method):
        def call_method(*arguments, **options):
            calls.append(method)
            if len(calls) == call_index + 1:
                run_job(tmp_path, 2, overwrite=True)
            return method(*arguments, **options)

        return call_method

    monkeypatch.setattr(Directory, "hold_lock", lambda self: nullcontext())
    for name in ("write", "move_file", "remove_files"):
        monkeypatch.setattr(Directory, name, inject_concurrent_job(getattr(Directory, name)))
    with suppress(StorageError):
        committer.commit_job({})
    if (tmp_path / "_SUCCESS").exists():
        assert_published(tmp_path, pd.read_parquet(tmp_path).prediction[0])
    run_job(tmp_path, 2, overwrite=True)
    assert_published(tmp_path, 2)


def test_commit_protocol_on_s3(s3):
    url, options = f"{s3.url}/committer", {"storage_options": s3.storage_options}
    stage_parts(open_committer(url, **options), indices_to_stage=[1])
    assert run_job(url, **options) == [0, 2]
    assert run_job(url, **options) is None
    with pytest.raises(StorageError, match="--overwrite"):
        open_committer(url, 2, **options)
    with pytest.raises(StorageError, match="inside the input"):
        open_committer(f"{url}/more", inputs=[url.replace("s3:", "s3a:")], **options)
    run_job(url, 2, parts="ab", overwrite=True, **options)
    assert pd.read_parquet(url, **options).values.tolist() == [[row, 2] for row in range(4)]
    assert len(Directory.from_path(url, **options).list_entries()) == 4
