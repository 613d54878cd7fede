"""`falchion plot`: what it reads, the numbers that it draws, and what it refuses."""

import json

import matplotlib.image
import pytest
from falchion.bench._charts import CHARTS
from falchion.bench._results import read_results
from falchion.cli import main

H100 = "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)"


def linear(shape=(1, 64, 64), case="nvfp4", device=H100, **times):
    times = {"falchion": 1, "BF16": 2} | times
    return json.dumps({"suite": "linear", "device": device, "shape": shape, "microseconds": times, "case": case})


def norm(shape, falchion, pytorch):
    times = {"falchion": falchion, "PyTorch": pytorch, "copy": 1}
    return json.dumps({"suite": "rms_norm", "device": H100, "shape": shape, "microseconds": times, "case": ""})


@pytest.fixture
def saved(tmp_path):
    def save(*lines, name="bench.jsonl"):
        (tmp_path / name).write_bytes(b"\n".join(line if isinstance(line, bytes) else line.encode() for line in lines))
        return tmp_path / name

    return save


@pytest.fixture
def plot(tmp_path, capsys):
    def command(*files, status=0):
        assert main(["plot", *map(str, files), "-o", str(tmp_path / "new" / "plots")]) == status
        return capsys.readouterr().err if status else {file.name: file for file in tmp_path.glob("new/plots/*")}

    return command


def lines_of(suite, *files):
    return {line.label: list(line.points.items()) for line in CHARTS[suite](read_results(files)[0][suite]).lines}


def test_plots_what_bench_prints(plot, saved, capsys):
    for suite in ("linear", "rms_norm"):
        assert main(["bench", suite, "--shapes", "64x128", "--tokens", "1", "4", "--device", "cpu", "--json"]) == 0
    first, second, third = capsys.readouterr().out.splitlines()
    assert set(plot(saved(first, second))) == {"linear.png"}
    assert CHARTS["linear"](read_results([saved(first)])[0]["linear"]).baseline == "PyTorch BF16"
    pictures = plot(saved(first, second), saved(third, name="more.jsonl"))
    assert set(pictures) == {"linear.png", "rms_norm.png"}
    assert all(matplotlib.image.imread(file).std() > 0 for file in pictures.values())


def test_each_layer_weighs_the_same_in_a_speed_up(saved):
    first = saved(linear((16, 64, 64)), linear(BF16=1), linear((1, 32, 64), BF16=8), linear(case="mxfp4", BF16=3))
    again = saved(linear(BF16=4, Humming=8), '{"suite": "model", "values": {}}', name="again.jsonl")
    assert lines_of("linear", first, again) == {
        "Falchion nvfp4, 1 to 2 layers": [(1, pytest.approx(4)), (16, pytest.approx(2))],
        "Falchion mxfp4, 1 layer": [(1, pytest.approx(3))],
        "Humming nvfp4, 1 layer": [(1, pytest.approx(0.5))],
    }


def test_a_norm_is_shown_on_the_most_rows_of_each_width(saved):
    file = saved(norm((512, 4096), 2, 4), norm((1, 4096), 9, 9), norm((999, 128), 1, 5), norm((512, 4099), 4, 8))
    assert lines_of("rms_norm", file) == {
        "Falchion": [(128, pytest.approx(1)), (4096, pytest.approx(0.5))],
        "PyTorch": [(128, pytest.approx(0.2)), (4096, pytest.approx(0.25))],
        "Falchion, misaligned rows": [(4099, pytest.approx(0.25))],
        "PyTorch, misaligned rows": [(4099, pytest.approx(0.125))],
    }


def test_files_as_editors_save_and_cat_joins_them(saved):
    lines = linear(), linear((16, 64, 64))
    edited = saved(*(f"\ufeff{line} \r\n\r\n\t\r" for line in lines), name="edited.jsonl")
    assert read_results([edited]) == read_results([saved(*lines)])


def test_lines_that_are_left_out_are_counted(plot, saved, capsys):
    plot(saved(linear(), linear().replace("linear", "Linear"), *['{"suite": "gemm"}'] * 2))
    assert "no plot   1 of 'Linear', 2 of 'gemm'" in capsys.readouterr().out


def test_names_stay_text(plot, saved):
    assert set(plot(saved(linear(case=r"$\no{$", device=r"$\such^$")))) == {"linear.png"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (linear()[:-9], "each line must be a whole JSON object, as `falchion bench --json` prints them"),
        pytest.param("[" * 100_000, "each line must be a whole JSON object", id="deep"),
        ("[1]", "each line must be a JSON object, but this is [1]"),
        (linear().encode("utf-16"), "this is not UTF-8"),
        ("{}", "suite must be printable text, but is missing"),
        (linear(case="\ud800"), r"case must be printable text, but is '\ud800'"),
        (linear((64, 64)), "shape must be 3 whole numbers from 1 to 2^30, but is [64, 64]"),
        (linear((0, 64, 64)), "shape must be 3 whole numbers"),
        (linear().replace("BF16", "FP16"), "BF16 must be a time from 0.001 to 1e12 microseconds, but is missing"),
        (linear(falchion=0), "falchion must be a time"),
        (linear(BF16="2,5"), "BF16 must be a time"),
        (linear(Humming=float("nan")), "Humming must be a time"),
        (linear(device="CPU"), f"a plot shows one device, but this is 'CPU' and an earlier line has '{H100}'"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written(plot, saved, tmp_path, line, cause):
    file = saved(linear(), "", line)
    assert f"plot: {file}, line 3: {cause}" in plot(file, status=1)
    assert not (tmp_path / "new").exists()


def test_files_with_nothing_to_plot(plot, saved, tmp_path):
    assert "no measurement of linear or rms_norm" in plot(saved('{"suite": "gemm"}'), status=1)
    assert f"No such file or directory: '{tmp_path}/absent'" in plot(tmp_path / "absent", status=1)
