"""The fine-tuning example, on a tiny model in a folder."""

import re
import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))["main"]
TEXT = "A café by the river serves tea.\nThe ferry leaves at noon.\n" * 20
ON_THE_GPU_IF_ANY = [pytest.mark.gpu] if torch.cuda.is_available() else []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path, capsys):
    def run(content, *options):
        file = tmp_path / "my text.txt"
        if content is not None:
            file.write_bytes(content)
        main([*map(str, (file, "--model", model, "--context", 32, "--steps", 1, *options))])
        return capsys.readouterr().out

    return run


def losses(name, output):
    return [float(loss) for loss in re.findall(rf"{name} +step +\d+ +loss (\S+)", output)]


@pytest.mark.parametrize("lora", [pytest.param(b, marks=ON_THE_GPU_IF_ANY) for b in (False, True)])
def test_it_learns_as_stock_does_and_saves_the_result(run, tmp_path, lora):
    if lora:
        pytest.importorskip("peft")
    options = "--steps", 40, "--learning-rate", 1e-3, "--compare", "--output", tmp_path / "out"
    output = run(TEXT.encode(), *options, *["--lora"] * lora)
    ours, stock = losses("tileformer", output), losses("stock", output)
    assert len(ours) == 2 and ours == pytest.approx(stock, rel=0.01)
    assert ours[1] < ours[0] - 0.05
    assert float(re.search(r"at most ([\d.]+)%", output)[1]) < 1
    assert f"2 x LlamaDecoderLayer: {'fused' if ON_THE_GPU_IF_ANY else 'stock'}" in output
    assert (tmp_path / "out" / f"{'adapter_' * lora}model.safetensors").exists()


def test_a_file_reads_the_same_however_it_was_saved(run):
    expected = run(TEXT.encode())
    windows = TEXT.replace("\n", "\r\n")
    for output in (
        run(windows.encode("utf-8-sig")),
        run(windows.encode("utf-16"), "--encoding", "utf-16"),
    ):
        assert output.splitlines()[0] == expected.splitlines()[0]
        assert losses("tileformer", output) == pytest.approx(losses("tileformer", expected), 1e-4)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, (), "No such file.*my text.txt"),
        (b"short", (), "my text.txt has 5 tokens"),
        (TEXT.encode("cp1252"), (), "my text.txt.*--encoding"),
        (b"t\0e\0a\0" * 40, (), "my text.txt has zero bytes.*--encoding"),
        (TEXT.encode(), ("--context", 65), "this model takes 2 to 64"),
        (TEXT.encode(), ("--steps", 0), "0 is not positive"),
    ],
    ids=["missing", "short", "cp1252", "utf-16", "context", "steps"],
)
def test_what_cannot_be_used_is_named(run, capsys, content, options, cause):
    with pytest.raises(SystemExit):
        run(content, *options)
    assert re.search(cause, capsys.readouterr().err)
