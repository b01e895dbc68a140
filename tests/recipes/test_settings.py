"""A model or dataset with several settings names the one that is wrong, and what is allowed."""

import functools
import math

import pytest
import tiny_chats
from harness import hvdtrain

from hvdtrain import UsageError
from hvdtrain.recipes import image, language, speech, translation
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.speech.vocabulary import Units

pytestmark = pytest.mark.usefixtures("cache")
COUNT, FRACTION, SWITCH = "a whole number, at least 1", "a number from 0 to 1", "true or false"
WORDS = {"vocabulary": b"a\nb", "language": "en"}


def recognizer(model, kind):
    return functools.partial(model, {}, Units(kind).vocabulary(["A B"]).saved)


RESNET, GNMT = functools.partial(image.ResNet, 3), functools.partial(translation.GNMT, WORDS)
LAS = recognizer(speech.ListenAttendSpell, "graphemes")
TDNN = recognizer(speech.TdnnLstm, "lexicon")


def refusal(build, key, value):
    """Build with one setting, whose key may be dotted."""
    for name in reversed(key.split(".")):
        value = {name: value}
    with pytest.raises(UsageError) as caught:
        build(**value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model", "key", "value", "wanted"),
    [
        (RESNET, "depth", 19, "18, 34 or 50 for large images, or 6n+2 (8, 14, 20, ...) for small"),
        (RESNET, "depth", "deep", "18, 34 or 50"),
        (RESNET, "width", -4, COUNT),
        (RESNET, "width", 1.5, COUNT),
        (RESNET, "dropout", 20, FRACTION),
        (RESNET, "label_smoothing", -0.1, FRACTION),
        (GNMT, "width", 0, COUNT),
        (GNMT, "layers", 1, "a whole number, at least 2"),
        (GNMT, "dropout", "high", FRACTION),
        (GNMT, "beam", 0, COUNT),
        (GNMT, "init", "xavier", "mlperf or small"),
        (GNMT, "length_penalty", float("nan"), "a number"),
        (GNMT, "bleu_lowercase", "no", SWITCH),
        (GNMT, "bleu_tokenizer", "moses", "one of sacrebleu's tokenizers, such as 13a"),
        (LAS, "layers", 0, COUNT),
        (LAS, "attention", True, COUNT),
        (LAS, "norm_momentum", 2, FRACTION),
        (LAS, "init", "mlperf", "lingvo or small"),
        (TDNN, "criterion", "rnnt", "mmi or ctc"),
        (TDNN, "beam", 0, "a number above 0"),
        (TDNN, "lm_weight", -1, "a number, at least 0"),
    ],
)
def test_a_model_names_its_wrong_setting(model, key, value, wanted):
    assert refusal(model, key, value).startswith(f"model.{key} is {value!r}, but must be {wanted}")


def test_a_speech_model_names_the_units_that_it_needs():
    with pytest.raises(UsageError, match="kind is 'lexicon', but must be graphemes or pieces"):
        recognizer(speech.ListenAttendSpell, "lexicon")()
    with pytest.raises(UsageError, match="kind is 'graphemes', but must be lexicon"):
        recognizer(speech.TdnnLstm, "graphemes")()


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("lora.r", 0, COUNT),
        ("lora.lora_alpha", "big", "a number"),
        ("lora.lora_dropout", 5, FRACTION),
        ("lora.bias", "some", "none, all or lora_only"),
        ("lora", 8, "a section with keys, as in model.lora.r=16"),
        ("generation", 8, "a section with keys, as in model.generation.max_new_tokens=64"),
        ("checkpointing", "no", SWITCH),
        ("groups", ["head"], "a list such as [{params:[head],lr:0.01}]"),
        ("label_smoothing", 0.5, "at least 0 and below 0.5"),
    ],
)
def test_a_language_model_names_its_wrong_setting(tmp_path, key, value, wanted):
    tiny_chats.save(tmp_path)
    message = refusal(functools.partial(language.DPO, str(tmp_path)), key, value)
    assert message == f"model.{key} is {value!r}, but must be {wanted}."


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("features.style", "mfcc", "kaldi or lingvo"),
        ("features.sample_rate", 16, "a number, at least 2000"),
        ("features.bins", 0, COUNT),
        ("features.shift", 0, "a time in seconds, at least one sample long"),
        ("noise.probability", 50, FRACTION),
        ("noise.snr", 10, "a range in decibels, such as [10,20]"),
        ("spec_augment.time_masks", 1.5, "a whole number, at least 0"),
        ("spec_augment.time_share", 20, FRACTION),
        ("speeds", [0.9, 3], "a list of numbers from 0.5 to 2, such as [0.9,1,1.1]"),
        ("max_seconds", -1, "a number above 0"),
        ("units.stride", 0, COUNT),
    ],
)
def test_speech_data_names_its_wrong_setting(key, value, wanted):
    message = refusal(functools.partial(speech.KaldiFolder, "data", training=True), key, value)
    section = "model" if key.startswith("units") else "data.train"
    assert message == f"{section}.{key} is {value!r}, but must be {wanted}."


def test_limits_can_be_lifted():
    for limit in (0, math.inf):
        speech.KaldiFolder("data", training=True, max_seconds=limit)
    TDNN(beam=math.inf)
    assert Units(max_length=math.inf).max_length == math.inf


def test_a_broken_library_is_not_called_absent(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import its_missing_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"broken is installed, but .*its_missing_part"):
        optional("broken", "speech")
    with pytest.raises(UsageError, match="Run: pip install its-missing-part"):
        optional("its_missing_part.below", "speech")


def test_no_as_text_does_not_allow_shell_commands():
    message = refusal(functools.partial(speech.KaldiFolder, "data"), "allow_commands", "no")
    assert message == "data.allow_commands is 'no', but must be true or false."


@pytest.mark.parametrize(
    ("key", "value", "wanted"),
    [
        ("image_size", [32, 32], COUNT),
        ("augment", "no", SWITCH),
        ("as_bytes", "off", SWITCH),
        ("classes", 10, "a list of folders, such as [cat,dog]"),
    ],
)
def test_image_data_names_its_wrong_setting(tmp_path, key, value, wanted):
    (tmp_path / "cat").mkdir()
    message = refusal(functools.partial(image.ImageFolder, str(tmp_path)), key, value)
    assert message == f"The dataset's {key} is {value!r}, but must be {wanted}."


def test_parallel_text_names_its_wrong_setting():
    build = functools.partial(translation.ParallelText, "pairs.tsv", training=True)
    assert refusal(build, "pieces", "8k") == f"data.train.pieces is '8k', but must be {COUNT}."


def test_a_job_with_a_wrong_setting_ends_with_that_message_and_no_traceback(tmp_path):
    result = hvdtrain("model.dropout=20", f"run.dir={tmp_path}")
    assert result.status == 2 and "Traceback" not in result.output
    assert "model.dropout is 20, but must be a number from 0 to 1." in result.output
