"""Models of a kind that endmark does not handle."""

import pytest
from gguf import GGUFValueType as T

import endmark
from support.command import assert_refused, run
from support.retrievers import bert
from support.sources import write_json

CLASSIFIER = ["BertForSequenceClassification"]


def source(bench, pooling=None, **config):
    return bench.source(bert(), pooling=pooling, files={"config.json": {"model_type": "bert"} | config})


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "a masked language model"),
        ({"architectures": ["BertForTokenClassification"]}, "a token classifier"),
        ({"architectures": CLASSIFIER, "id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}, "a text classifier"),
        ({"architectures": CLASSIFIER, "transformers_version": "4.6.0"}, "a text classifier"),
        ({"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}, "a speech model"),
    ],
)
def test_it_is_skipped_in_one_line(bench, config, kind):
    folder = source(bench, **config)
    result = run("check", folder)
    line, verdict = result.stdout.splitlines()
    assert (result.returncode, f"it is {kind}," in line, verdict) == (0, True, f"{folder}: skipped")
    assert endmark.fix(folder).edits == ()


def test_one_without_a_vocabulary(tmp_path):
    write_json(tmp_path / "config.json", {"architectures": ["Dinov2Model"]})
    write_json(tmp_path / "preprocessor_config.json", {})
    assert [skipped.check for skipped in endmark.check(tmp_path).skipped] == ["all"]


def test_a_classifier_is_not_called_a_reranker(bench):
    assert_refused(run("show", source(bench, architectures=CLASSIFIER, num_labels=3)), "a text classifier")
    labels = {"bert.classifier.output_labels": (["NEGATIVE", "POSITIVE"], T.ARRAY, T.STRING)}
    assert "a text classifier" in endmark.check(bench.file(bert(raw=labels))).skipped[0].reason


def test_what_is_an_embedder_or_a_reranker_all_the_same(bench):
    assert endmark.show(source(bench, "mean", architectures=["BertForMaskedLM"])).kind == "embedding"
    assert endmark.show(source(bench, architectures=CLASSIFIER, id2label={"0": "LABEL_0"})).kind == "reranker"
    two_labels = source(bench, architectures=CLASSIFIER, num_labels=2, _name_or_path="org/monobert-msmarco")
    assert endmark.show(two_labels).kind == "reranker"
    with_pooling = {"source": source(bench, architectures=["BertForMaskedLM"]), "overrides": {"pooling": "mean"}}
    assert bench.repair(bert(), **with_pooling) == {"bert.pooling_type": 1}


def test_a_bare_encoder_draws_no_warning(bench):
    assert {each.severity for each in endmark.check(source(bench, architectures=["BertModel"])).findings} == {"note"}
