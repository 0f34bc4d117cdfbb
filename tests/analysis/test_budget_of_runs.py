"""Budgets from an engine's own programs: live, recorded and planned."""

import json

import pytest

from tests.support import made_up_traces as made_up
from tests.support.helpers import checked_json, ledgerprobe, report, select, total
from tests.support.made_up_engines import write_engine
from tests.support.plain_model import LAYER_WEIGHT_BYTES, LAYERS, record


def budget(*arguments):
    return checked_json(ledgerprobe("budget", *arguments, "--format", "json").stdout, "budget")


def imported(directory, trace, *options):
    directory.mkdir()
    (directory / "model.json").write_text(json.dumps(made_up.CONFIG))
    path = trace.write(directory / "trace.json")
    ledgerprobe("import", path, "-o", directory / "run", "--model", directory / "model.json", *options)
    return directory / "run"


def test_a_live_run_predicts_another_size(tmp_path):
    small = record(tmp_path / "small", [4], decode_batches=[2, 2, 3, 3, 2, 2, 2, 2])
    large = record(tmp_path / "large", [], decode_batches=[40])
    predicted, real = budget(small, "--batch", 40, "--context", 11), report(large)
    for column in ("kernels", "weight_bytes", "activation_bytes", "flops"):
        assert predicted["totals"][column] == real["totals"][column]
    assert predicted["budget"]["memory"]["weight_bytes"] > LAYERS * LAYER_WEIGHT_BYTES
    assert predicted["budget"]["memory"]["fits"] is None
    assert any("KV cache" in warning for warning in predicted["warnings"])


def test_achieved_is_against_the_runs_own_device(tmp_path):
    run = record(tmp_path / "a", [], decode_batches=[2] * 12)
    own = budget(run, "--bandwidth", 10)
    achieved = own["budget"]["achieved"]
    assert (own["budget"]["batch"], own["budget"]["context"], achieved["requests"]) == (2, 11, 2)
    assert achieved["tokens_per_second"] == pytest.approx(2e9 / achieved["step_ns"])
    assert achieved["share_of_ceiling"] == pytest.approx(total(own["rows"]) / 10 / achieved["step_ns"])
    assert not any("observed steps" in warning for warning in own["warnings"])
    assert any(
        "observed steps" in warning for warning in budget(record(tmp_path / "b", [4]), "--phase", "prefill")["warnings"]
    )
    assert budget(run, "--gpu", "H100")["budget"]["achieved"]["share_of_ceiling"] is None


@pytest.mark.parametrize("shapes", [True, False])
def test_a_recording_predicts_another_size(tmp_path, shapes):
    def trace(rows):
        return made_up.Trace().decode(rows).eager(made_up.forward(rows) + made_up.head(rows), shapes=shapes)

    small = imported(tmp_path / "small", trace(2), "--context", 50)
    large = imported(tmp_path / "large", trace(16), "--context", 700)
    predicted, real = budget(small, "--batch", 16, "--context", 700), report(large)
    for column in ("kernels", "weight_bytes", "activation_bytes", "kv_bytes", "flops"):
        assert [row[column] for row in predicted["rows"]] == [row[column] for row in real["rows"]]
    assert (predicted["totals"]["basis"]["device_ns"], predicted["totals"]["copy_ns"]) == ("predicted", None)
    assert predicted["budget"]["gpu"]["name"] == "H100"
    assert predicted["budget"]["achieved"]["step_ns"] == report(small)["phases"][0]["wall_ns"]


def test_a_recordings_own_graphs_set_its_launch_term(tmp_path):
    forward = made_up.forward(2)
    trace = made_up.Trace().decode(2).replay(forward[:20]).replay(forward[20:]).eager(made_up.head(2))
    summary = budget(imported(tmp_path / "run", trace), "--context", 10)["budget"]
    assert [summary[kind]["host_launches"] for kind in ("without_graphs", "with_graphs")] == [len(forward) + 2, 4]


def test_a_recording_with_no_sizes_has_no_ceiling(tmp_path):
    trace = made_up.Trace().decode(2).eager(made_up.forward(2), shapes=False).write(tmp_path / "trace.json")
    assert "give --context" in ledgerprobe("budget", trace, status=2).stderr
    document = budget(trace, "--context", 10)
    assert (document["budget"]["bytes_per_token"], document["budget"]["ceiling_tokens_per_second"]) == (None, None)
    assert any("--model" in warning for warning in document["warnings"])
    assert "unknown" in ledgerprobe("budget", trace, "--context", 10).stdout


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_a_plan_agrees_with_its_models_config(tmp_path, phase):
    write_engine(tmp_path / "engine")
    (tmp_path / "model.json").write_text(json.dumps(made_up.CONFIG))
    options = ("--batch", 8, "--context", 64, "--gpu", "L4", "--phase", phase)
    plan, config = budget(tmp_path / "engine", *options), budget(tmp_path / "model.json", *options)
    assert plan["run"]["engine"] == "trtllm"
    assert plan["budget"]["memory"] == config["budget"]["memory"]
    assert plan["totals"]["flops"] == config["totals"]["flops"]
    assert total(select(plan["rows"], "mlp_proj"), "weight_bytes") == total(
        select(config["rows"], "mlp_proj"), "weight_bytes"
    )
    assert plan["budget"]["achieved"] is None
    assert {verdict["basis"] for verdict in plan["verdicts"]} == {"config"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--tp", 2), "--tp is for a config"), (("--phase", "prefill"), "no prefill step"), (("--rank", 3), "no rank 3")],
)
def test_what_a_run_cannot_give_is_refused(tmp_path, options, cause):
    run = record(tmp_path, [], decode_batches=[2])
    assert cause in ledgerprobe("budget", run, *options, status=2).stderr


def test_a_cpus_speed_never_stands_under_a_gpus_heading(tmp_path):
    run = record(tmp_path, [], decode_batches=[2] * 12)
    sections = ledgerprobe("budget", run, "--gpu", "H100").stdout.split("\n\n")
    (achieved,) = (section for section in sections if "achieved" in section)
    assert achieved.startswith("measured on the run's own device, cpu")
    assert "H100" not in achieved
    summary = budget(run, "--gpu", "H100")["budget"]
    assert (summary["achieved_on"], summary["prediction"]["calibration"]) == ("cpu", None)


def test_measured_times_calibrate_the_model_on_their_own_gpu(tmp_path):
    trace = made_up.Trace().decode(2).replay(made_up.forward(2)).eager(made_up.head(2))
    run = imported(tmp_path / "run", trace, "--context", 50)
    own, plain = budget(run), budget(run, "--no-calibration")["budget"]
    measured = report(run)["phases"][0]["wall_ns"]
    assert own["budget"]["predicted_step_ns"] == pytest.approx(measured, rel=1e-3)
    assert plain["predicted_step_ns"] == own["budget"]["prediction"]["uncalibrated_step_ns"] > 1.2 * measured
    assert total(own["rows"], "device_ns") <= 1.001 * measured
    assert plain["prediction"]["calibration"] is None
    assert budget(run, "--gpu", "B200")["budget"]["prediction"]["calibration"] is None
    # These kernels are quicker than the model's floor, which must not carry a large step past the peaks.
    large = budget(run, "--batch", 100_000, "--context", 100_000)["budget"]
    assert large["predicted_step_ns"] >= large["bandwidth_ns"]


@pytest.mark.parametrize("launch", ["eager", "replay"])
def test_a_host_that_a_profiler_slowed_calibrates_only_the_kernels(tmp_path, launch):
    """With a graph for each kernel, the step is piecewise."""

    def summary(name, waited):
        trace = made_up.Trace().decode(2)
        for kernel in made_up.forward(2) + made_up.head(2):
            getattr(trace, launch)([kernel]).now += waited
        return budget(imported(tmp_path / name, trace, "--context", 50))["budget"]

    slow, slower = summary("slow", 47), summary("slower", 147)
    calibrations = [each["prediction"]["calibration"] for each in (slow, slower)]
    assert calibrations[1]["measured_step_ns"] > 2.5 * calibrations[0]["measured_step_ns"]
    assert [each["launch_ns"] for each in calibrations] == [None, None]
    assert slower["predicted_step_ns"] == slow["predicted_step_ns"] < calibrations[0]["measured_step_ns"] / 5
