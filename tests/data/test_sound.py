"""Recordings of any length, rate and format train, predict and export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from clocks import counted_time
from scipy import signal

import nago
from nago.data import augment, sound


def chirp(name, rate=8_000, seconds=0.4, seed=0):
    """The two classes are each other's reverse."""
    times = np.arange(round(seconds * rate)) / rate
    low, high = np.random.default_rng(seed).uniform([300, 1_500], [600, 2_500])
    ends = (low, high) if name == "rising" else (high, low)
    return 0.5 * signal.chirp(times, ends[0], seconds, ends[1]) * np.hanning(len(times))


def recordings(root="data", count=20):
    for name in "rising", "falling":
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            rate, suffix = [(8_000, "wav"), (22_050, "flac"), (44_100, "WAV")][index % 3]
            samples = chirp(name, rate, 0.2 + index / 40, index)
            channels = np.stack([samples] * (1 + index % 2), 1)
            soundfile.write(f"{root}/{name}/take{index % 5}_{index}.{suffix}", channels, rate)
    return root


def test_a_spectrogram_agrees_with_pytorchs_transform_and_puts_a_tone_in_its_band():
    samples = np.random.default_rng(0).normal(size=160 * 63).astype(np.float32)
    samples += 30 * np.sin(2 * np.pi * 1_000 * np.arange(len(samples)) / 16_000).astype(np.float32)
    spectra = torch.stft(
        torch.tensor(samples), 512, 160, 400, torch.hann_window(400), pad_mode="constant", return_complex=True
    )
    hertz = 700 * (10 ** (np.linspace(*2595 * np.log10(1 + np.array([50, 8_000]) / 700), 66) / 2595) - 1)
    filters = [np.interp(np.arange(257) * 16_000 / 512, hertz[at : at + 3], [0, 1, 0]) for at in range(64)]
    power = np.array(filters) @ spectra.abs().square().numpy()
    found = sound.spectrogram(samples, 64)[..., 0]
    np.testing.assert_allclose(found, np.log(power / power.max() + 1e-7), atol=2e-3)
    assert hertz[1 + found.mean(1).argmax()] == pytest.approx(1_000, abs=30)


def test_the_rate_the_format_the_channels_and_the_volume_make_no_difference():
    soundfile.write("a.wav", chirp("rising", 8_000), 8_000, "FLOAT")
    soundfile.write("b.flac", np.outer(chirp("rising", 44_100), [0.1, 0.5]), 44_100, "PCM_24")
    first, second = (sound.spectrogram(sound.waveform(Path(name)), 32) for name in ("a.wav", "b.flac"))
    assert np.abs(first - second).max() < 0.05


def test_the_augmentation_never_reverses_time():
    ramp = torch.linspace(0, 40, 32).expand(200, 32, 32)[..., None]
    varied = augment.vary_sound(ramp, torch.Generator().manual_seed(0))[..., 0]
    assert (varied[:, :, 20:].mean((1, 2)) > varied[:, :, :12].mean((1, 2))).all()
    assert varied.std(0).min() > 0.3


def test_a_run_its_model_its_file_and_its_script_agree_on_recordings(cli):
    result = nago.fit("speedrun", recordings(), epochs=6, output="run")
    assert result.test_accuracy == 1
    names = ["data/rising/take1_1.flac", "data/falling/take2_2.WAV", "data/falling/take3_18.wav"]
    expected = [row["probability"] for row in nago.predict("run", names)]
    found = json.loads(cli("export", "run", "--json").stdout)
    assert (found["test_accuracy"], found["agreement"]) == (1, 1)
    assert [row["probability"] for row in nago.predict("run/model.onnx", names)] == pytest.approx(expected, abs=1e-4)
    waveform = sound.waveform(Path(names[0]))[None, None]
    [logits] = onnxruntime.InferenceSession("run/model.onnx").run(None, {"images": waveform})
    np.testing.assert_allclose(logits, nago.load_model("run")(torch.tensor(waveform[0])).detach(), atol=1e-3)
    words = subprocess.run([sys.executable, "run/model.onnx.py", *names], capture_output=True, text=True).stdout.split()
    assert words[::2] == ["rising", "falling", "falling"]
    assert [float(word[:-1]) / 100 for word in words[1::2]] == pytest.approx(expected, abs=2e-3)
    assert json.loads(cli("export", "run", "--int8", "--json").stdout)["test_accuracy"] == 1


def test_a_table_of_recordings_is_read_as_their_folders_are():
    rows = [f"{path},{path.parent.name}" for path in Path(recordings()).glob("*/*")]
    Path("list.csv").write_text("\n".join(["file,label", *rows]))
    listed, sorted_ = (nago.load_dataset(source).test for source in ("list.csv", "data"))
    np.testing.assert_array_equal(listed.array, sorted_.array)


def test_each_file_that_cannot_be_read_is_named_with_its_cause(cli, monkeypatch):
    recordings()
    Path("data/rising/empty.wav").touch()
    Path("data/rising/text.wav").write_text("no sound at all, but words")
    soundfile.write("data/rising/silent.wav", np.zeros(0), 8_000)
    soundfile.write("data/rising/nan.wav", np.full(9, np.nan), 8_000, "FLOAT")
    broken = {
        Path(path).stem: why
        for path, why in json.loads(cli("data", "check", "data", "--json").stdout)["broken"].items()
    }
    assert broken == {
        "empty": "it is empty",
        "nan": "it holds a NaN or an infinity",
        "silent": "it holds no samples",
        "text": "it is no sound that can be read: format not recognised",
    }
    soundfile.write("data/rising/long.wav", np.zeros(1_000 * 301), 1_000)
    assert "long.wav: it is longer than 300 s" in cli("data", "check", "data", status=1).stdout
    assert "long.wav" in cli("train", "speedrun", "--dataset=data", status=2).stderr


def test_sounds_that_are_named_as_images_fail_the_check_by_their_true_cause(cli):
    for path in Path(recordings()).glob("*/*"):
        shutil.move(path, path.with_suffix(".png"))
    assert "it is a sound, and no image" in cli("data", "check", "data", status=1).stdout


def test_without_soundfile_the_extra_is_named(monkeypatch):
    recordings()
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(nago.ConfigError, match="extra 'audio'"):
        nago.check_dataset("data")


def test_an_augmentation_that_would_reverse_time_is_refused():
    with pytest.raises(nago.ConfigError, match="reverse recordings in time"):
        nago.fit("speedrun", recordings(), augment="crop")


@pytest.mark.slow
def test_auto_races_on_sound_and_validates_a_few_groups_by_folds(monkeypatch):
    counted_time(monkeypatch)
    result = nago.auto(recordings(count=40), group_pattern=r"take(\d)", max_hours=0.05, pretrained=False, output="a")
    assert result.metrics["augment"] == "sound" and result.metrics["export"]["test_accuracy"] > 0.9
    assert "too few for an interval" in result.verdict and " folds, was" in result.verdict
    runs = sorted(Path("a/finalists").glob("0-*/seen.npz"))
    heats, *folds = (set(np.load(path)["validated"]) for path in [next(Path("a/heats").glob("*/seen.npz")), *runs])
    assert (
        len(folds) > 1
        and len(heats.union(*folds)) == sum(map(len, [heats, *folds])) == 80 - result.metrics["test_images"]
    )
