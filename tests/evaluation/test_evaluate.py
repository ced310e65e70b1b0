import csv
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sk

import jax_anomaly as ja


def test_the_summary_matches_sklearn_on_what_predict_gives(trained, washers, tmp_path):
    summary = ja.evaluate(trained, out=tmp_path)
    assert summary == json.loads((tmp_path / "summary.json").read_text()) | {
        "settings": summary["settings"]
    }
    found = ja.load(trained).predict(washers / "test")
    bad = np.array(["/good/" not in path for path in found.path])
    truth = np.zeros(found.mask.shape, bool)
    truth[bad] = [Image.open(path) for path in sorted(washers.glob("ground_truth/*/*"))]

    def each(scorer, chosen):
        pairs = zip(truth[chosen], found.mask[chosen], strict=True)
        return np.mean([scorer(t.ravel(), m.ravel(), zero_division=1) for t, m in pairs])

    pooled = truth[bad].ravel(), found.mask[bad].ravel()
    expected = {
        "image_auroc": sk.roc_auc_score(bad, found.score),
        "image_ap": sk.average_precision_score(bad, found.score),
        "pixel_auroc": sk.roc_auc_score(truth.ravel(), found.anomaly_map.ravel()),
        "pixel_ap": sk.average_precision_score(truth.ravel(), found.anomaly_map.ravel()),
        "anomaly_only_mean_f1": each(sk.f1_score, bad),
        "anomaly_only_mean_iou": each(sk.jaccard_score, bad),
        "anomaly_only_global_f1": sk.f1_score(*pooled),
        "anomaly_only_precision": sk.precision_score(*pooled),
        "anomaly_only_recall": sk.recall_score(*pooled),
        "all_images_mean_f1": each(sk.f1_score, slice(None)),
        "all_images_global_f1": sk.f1_score(truth.ravel(), found.mask.ravel()),
        "false_alarm_rate": found.anomalous[~bad].mean(),
        "detection_rate": found.anomalous[bad].mean(),
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert all(low <= summary[key] <= high for key, (low, high) in summary["intervals"].items())
    assert set(summary["intervals"]) == {*expected, "aupro"}
    assert "100,000 pixels" in summary["unavailable"]["aupimo"]
    assert summary["pixel_auroc"] > 0.8
    assert summary["oracle"]["best_f1"] > 0
    assert list(summary["per_kind"]) == ["chip", "rust", "scratch"]
    with (tmp_path / "per_image.csv").open() as stream:
        assert sorted(float(row["score"]) for row in csv.DictReader(stream)) == sorted(found.score)


@pytest.mark.parametrize(
    ("removed", "missing", "present"),
    [
        (["ground_truth"], "pixel_ap", "image_auroc"),
        (["test/good"], "image_auroc", "pixel_ap"),
        (["test/chip", "test/rust", "test/scratch"], "detection_rate", "false_alarm_rate"),
    ],
)
def test_what_the_data_cannot_give_is_null_with_a_reason(removed, missing, present, run, data):
    for name in removed:
        shutil.rmtree(data / name)
    summary = ja.evaluate(run, data)
    assert summary[missing] is None
    assert summary["unavailable"][missing] in (run / "evaluation/report.html").read_text()
    assert summary[present] is not None


def test_the_report_is_self_contained_and_names_stay_text(run, data):
    kind = "<img src=x onerror=alert(1)>"
    for part in ("test", "ground_truth"):
        (data / part / "rust").rename(data / part / kind)
    ja.evaluate(run, data)
    page = (run / "evaluation/report.html").read_text()
    assert kind not in page
    assert "&lt;img src=x" in page
    assert "Synthetic data" in page
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}


def test_a_missing_mask_is_refused_and_earlier_results_stay(run, data, cli):
    ja.evaluate(run, data)
    (data / "ground_truth/chip/001_mask.png").unlink()
    status, _, error = cli("evaluate", run, data)
    assert (status, error.count("\n")) == (2, 1)
    assert "test/chip/001.png has no mask: expected ground_truth/chip/001_mask.png" in error
    assert (run / "evaluation/summary.json").exists()


def test_the_report_leads_with_errors_and_its_slider_counts_them(run, data, tmp_path):
    name = os.fsdecode(b"<!--<script><b>\xff.png")
    (data / "test/good/000.png").rename(data / "test/good" / name)
    shutil.copy(data / "test/good/001.png", data / "test/chip/000.png")
    shutil.copy(data / "test/rust/000.png", data / "test/good/002.png")
    summary = ja.evaluate(run, data)
    rows = list(csv.DictReader((run / "evaluation/per_image.csv").read_text().splitlines()))
    scores, bad = (np.array([float(row[key]) for row in rows]) for key in ("score", "label"))

    def counts(threshold):
        missed, rejected = (((scores > threshold) != bad)[bad == side] for side in (1, 0))
        return (
            f"{missed.sum()} of {missed.size} defects escaped",
            f"{rejected.sum()} of {rejected.size} good parts rejected",
        )

    page = (run / "evaluation/report.html").read_text()
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert tuple(headings[:2]) == counts(summary["thresholds"]["image"])
    outcomes = [title.split(":")[0] for title in headings if ":" in title]
    assert outcomes == ["Misses", "False alarms", "Hits"][: len(outcomes)]

    if not (browser := shutil.which("chromium")):
        pytest.skip("the slider needs chromium")
    moves = """<script>
      const seen = () => [outcome.textContent, byId("changes").textContent], states = [seen()];
      slider.value = 0; slider.dispatchEvent(new Event("input")); states.push(seen());
      slider.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"})); states.push(seen());
      byId("no-false-alarms").click(); states.push(seen());
      byId("no-misses").click(); states.push(seen());
      document.body.textContent = encodeURIComponent(JSON.stringify(states));
    </script>"""
    (tmp_path / "moved.html").write_text(page.replace("</body>", moves + "</body>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, (tmp_path / "moved.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    states = json.loads(unquote(re.search(r"<body>(\S*)", shown)[1].split("<")[0]))
    thresholds = [summary["thresholds"]["image"], -np.inf, scores.min(), scores[bad == 0].max()]
    thresholds.append(np.nextafter(scores[bad == 1].min(), -np.inf))
    assert [state[0].split(": ")[1] for state in states] == [
        ", ".join(counts(t)) for t in thresholds
    ]
    assert states[0][1] == ""
    passed = [row["path"] for row in rows if row["anomalous"] == "0"]
    assert r"test/good/<!--<script><b>\xff.png" in passed
    assert all(path in states[1][1] for path in passed)


@pytest.mark.parametrize("robust", [False, True])
def test_the_report_promises_a_false_alarm_rate_only_where_it_holds(trained, tmp_path, robust):
    ja.evaluate(trained, out=tmp_path, overrides={"threshold.robust": robust})
    assert ("rate of at most" in (tmp_path / "report.html").read_text()) != robust
