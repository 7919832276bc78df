"""The benchmarks run. Their times are not checked."""

from experiments import bench


def test_the_throughput_benchmark_reports_one_run_and_a_grid(capsys):
    bench.main(("throughput",), "td3 --hidden 16 --depth 1 --batch-size 16", rows=1000, steps=20, grid_size=4)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| td3")]
    assert [row[1] for row in rows] == ["1", "4"]
    assert float(rows[1][2]) > float(rows[1][3])
