"""The manual's tables are those that docs/figures gives, and their ratios are right."""

import dataclasses
from collections import Counter

import pytest

from benchmarks import manual
from benchmarks.generation.cases import CASES as GENERATION_CASES
from benchmarks.models.cases import CASES
from benchmarks.reports import decode, fp8, generation, layers, markdown, models
from benchmarks.reports.headline import headline
from benchmarks.results import ALL_IN_FP8, Results
from benchmarks.workloads import MAIN


def model_row(name, ms, **others):
    case, peaks = dataclasses.asdict(CASES[name]), {"tileformer": 3, "eager": 4}
    return {
        "case": case,
        "ms": ms,
        "peak_MiB": peaks,
        "layers": 4,
        "fused": 4,
        "notes": [],
    } | others


def generation_row(name, ms):
    figures = {n: {"median_ms": t, "first_token_ms": 9, "cache_MiB": 1} for n, t in ms.items()}
    return {"case": dataclasses.asdict(GENERATION_CASES[name]), "contenders": figures, "notes": []}


def fp8_row(case, unit, ms):
    row = {"case": dataclasses.asdict(case), "unit": unit, "layers": 4, "training": True, "ms": ms}
    figures = {"peak_MiB": {"16 bits": 10, "FP8": 8}, "errors": {"16 bits": 0.01, "FP8": 0.1}}
    return row | figures | {"fp8": {ALL_IN_FP8: 4}, "notes": []}


MODELS = [
    model_row("gpt2", {"tileformer": 2, "eager": 8, "compiled-graph": 3, "compiled-layers": 5}),
    model_row("llama-8b", {"tileformer": 10, "eager": 12, "liger": 9}, fused=3),
    model_row("bert-fine-tune", {"tileformer": 1, "eager": 3, "compiled-graph": 2}),
    model_row("bert-one", {"tileformer": 1, "eager": 6, "compiled-graph": 1.1}),
]
GENERATION = [
    generation_row("llama-1b-chat", {"stock": 20, "static": 3, "16-bit": 4}),
    generation_row("qwen3-0.6b-bulk", {"stock": 40, "static": 15, "16-bit": 5}),
    generation_row("t5-small", {"stock": 12, "16-bit": 4}),
]
FP8 = [
    fp8_row(MAIN["bert-large"], "layer", {"16 bits": 3, "FP8": 2, "one": 2.2, "other": 5}),
    fp8_row(CASES["llama-8b"], "step", {"16 bits": 12, "FP8": 10, "other": 40}),
]


def columns(text):
    """Those of the first table, by their headers."""
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.split("\n\n")[0].splitlines()
    )
    return {title: list(cells) for title, *cells in zip(header, *rows, strict=True)}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(manual, "CHARTS", ())
    (tmp_path / "docs/figures").mkdir(parents=True)
    results = Results("GPU", {"PyTorch": "2.11"}, "python -m it", ["bart"], MODELS)
    results.write(tmp_path / "docs/figures/models.json")
    (tmp_path / "README.md").write_text("<!-- figures: everyday -->\nold\n<!-- end -->\n")
    return tmp_path


def test_the_pages_hold_what_the_results_give():
    faults = []
    stale = [
        page.name
        for page in manual.pages(manual.ROOT)
        if manual.rewritten(page, manual.ROOT / manual.FOLDER, faults) != page.read_text("utf-8")
    ]
    assert not faults
    assert not stale, "run `python -m benchmarks.manual`"
    for report in manual.CHARTS:
        assert report.path(manual.ROOT / manual.FOLDER).with_suffix(".png").exists()


def test_each_figure_stands_once():
    names = Counter(name for page in manual.pages(manual.ROOT) for name in manual.names_in(page))
    assert names == dict.fromkeys(manual.FIGURES, 1)


def test_only_the_blocks_are_rewritten(root):
    sample = "```md\n<!-- figures: models -->\n```\n"
    page = root / "docs/page.md"
    page.write_text(f"{sample}Before\n<!-- figures: models -->\n<!-- end -->\nAfter\n")
    assert manual.refresh(root) == []
    text = page.read_text()
    assert text.startswith(f"{sample}Before\n<!-- figures: models -->\n\n| Model ")
    assert text.endswith(
        "These races did not finish: bart. Measured on one GPU with PyTorch 2.11, by "
        "`python -m it`.\n\n<!-- end -->\nAfter\n"
    )
    assert manual.refresh(root) == [] and page.read_text() == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<!-- figures: modles -->\n<!-- end -->", "'modles' is none of"),
        ("<!-- figures: models -->\nprose\n", "'models' has no `<!-- end -->`"),
        ("<!-- figures: models -->\n<!-- figures: fp8 -->\n<!-- end -->", "'models' has no"),
        ("<!-- figures: everyday -->\n<!-- end -->", "stands once, but not everyday"),
    ],
)
def test_a_bad_marker_is_an_error_that_changes_no_page(root, text, words):
    (root / "docs/page.md").write_text(text)
    with pytest.raises(manual.MarkerError, match=words):
        manual.refresh(root)
    assert "\nold\n" in (root / "README.md").read_text()


def test_a_block_without_results_is_named_and_stops_no_other(root):
    (root / "docs/page.md").write_text("<!-- figures: fp8 -->\nold\n<!-- end -->")
    (fault,) = manual.refresh(root)
    assert "fp8.json" in fault and "\nold\n" in (root / "docs/page.md").read_text()
    assert "| bert-fine-tune " in (root / "README.md").read_text()


def test_a_model_stands_against_its_own_best_peer():
    text = models.whole_models(MODELS)
    found = columns(text)
    assert found["What it is"][0] == "GPT-2, 4 layers, batch 16, 1024 tokens, autocast"
    assert found["Against eager"] == ["4.00x", "1.20x"]
    assert found["Against the best peer"] == ["1.50x", "0.90x"]
    assert found["Liger"] == ["", "9.00"] and found["A step's memory, of eager's"] == ["75%"] * 2
    assert text.endswith("- On llama-8b, 3 of 4 layers are fused.")
    assert columns(models.everyday(MODELS))["Model"] == ["bert-fine-tune"]
    assert columns(models.inference(MODELS))["Model"] == ["bert-one"]


def test_our_own_graph_has_a_column_and_is_no_peer():
    won, lost = (
        model_row(name, {"tileformer": ms, "in a graph": 1, "eager": 8, "compiled-graph": graph})
        for name, ms, graph in [("bert-512", 2, 3), ("bert-fine-tune", 4, 2)]
    )
    found = columns(models.everyday([won, lost]))
    assert found["In a CUDA graph"] == ["1.00", "1.00"]
    assert found["Against the best peer"] == ["1.50x", "0.50x"]
    assert "In a CUDA graph" not in columns(models.whole_models([*MODELS, won]))
    line = headline([*MODELS[:2], won, lost], GENERATION, FP8).splitlines()[1]
    assert line.endswith("-tune. There tileformer in a CUDA graph has 2.00x that peer's speed.")


def test_layers_and_kernels_stand_against_their_best_peers():
    ms = {"tileformer": 2, "in a graph": 1.5, "save_memory": 2.1, "unskipped": 3.4, "idle": 1.6}
    layer = {
        "workload": dataclasses.asdict(MAIN["bert-padded"]),
        "mode": "training",
        "peers": ["eager", "expert"],
        "ms_per_layer": ms | {"eager": 17, "expert": 3, "GEMMs": 1},
        "peak_MiB": {"tileformer": 80, "save_memory": 55, "eager": 100},
        "notes": ["a remark"],
    }
    us = {"tileformer": 10, "cuDNN": 40, "portable": 5, "FlashAttention-2": 8}
    rows = [
        layer,
        {"attention": "1, 2, 3, 4", "us": us},
        {"kernel": "softmax", "TB_per_s": {"tileformer": 2.7, "PyTorch": 1.0, "copy": 3.0}},
        {"errors": "linear", "relative": {"tileformer": 1.2e-7, "stock": 4e-7}},
        {"compiled": "tiny, training", "ms_per_layer": {"plain": 2.0, "compiled": 1.9}},
        {"scaling": "8 x 5", "figures": {"MiB": 10}},
        {"scaling": "80 x 5", "figures": {"MiB": 97}},
    ]
    for make, column, cell in [
        (layers.training, "Against the best peer", "1.50x"),
        (layers.floors, "Ours over its graph or idle", "1.25"),
        (layers.padding, "Gain", "1.70x"),
        (layers.save_memory, "With `save_memory`", "55%"),
        (layers.save_memory, "Its extra time", "+5.0%"),
        (layers.attention, "Against the best peer", "0.80x"),
        (layers.attention, "Those against FlashAttention-2", "1.60x"),
        (layers.bandwidth, "Share of copy", "90%"),
        (layers.float32_errors, "tileformer", "1.2e-07"),
        (layers.compiled, "compiled", "1.900 (0.95)"),
        (layers.scaling, "MiB", "97 (9.7x)"),
    ]:
        assert columns(make(rows))[column][-1] == cell
    assert layers.training(rows).endswith("a remark.") and not layers.inference(rows)


def test_decoding_stands_against_the_faster_layout():
    ours = dict.fromkeys(("INT4", "default rows", "KVCache", "bfloat16"), 10)
    us = {"cuDNN by token": 30, "cuDNN by head": 20, **ours}
    found = columns(decode.attention([{"shape": "1", "context": 8, "head_size": 4, "us": us}]))
    assert (found["cuDNN, 16 bits"], found["4 bits"]) == (["20.0"], ["10.0 (2.00x)"])


def test_generation_stands_against_stock_and_the_static_cache():
    text = generation.generation(GENERATION)
    found = columns(text)
    assert found["Against stock"][:3] == ["", "6.67x", "5.00x"]
    assert found["Against the static cache"] == ["", "", "0.75x", "", "", "3.00x", "", ""]
    assert text.endswith("- On T5-small, the static cache is not raced.")


def test_fp8_stands_against_16_bits_and_its_best_peer():
    found = columns(fp8.speed_and_errors(FP8))
    assert found["Against 16 bits"] == ["1.50x", "1.20x"]
    assert found["Against the best FP8 peer"] == ["1.10x", "4.00x"]


def test_the_headline_gives_whole_ranges_and_names_every_loss():
    whole, everyday, generate, in_fp8 = headline(MODELS, GENERATION, FP8).splitlines()
    assert "0.90x to 1.50x the speed of the best peer, and 1.20x to 4.00x" in whole
    assert whole.endswith("A peer is faster on llama-8b.")
    assert "1.10x to 2.00x" in everyday and "faster" not in everyday
    assert "3.00x to 8.00x the speed of stock, and 0.75x to 3.00x" in generate
    assert "2 of 3 cases" in generate and generate.endswith("faster on Llama 1B at batch 1.")
    assert "1.20x to 1.50x" in in_fp8 and "on a layer 1.10x that of" in in_fp8


def test_a_note_stands_once_and_stays_text():
    races = [("a", ["all", "<b>_x_|skip_padding\n*"]), ("b", ["all", "two"]), ("c", ["all", "two"])]
    assert markdown.notes(races).splitlines() == [
        "- In every row, all.",
        r"- On a, \<b>\_x\_\|skip_padding \*.",
        "- On b and c, two.",
    ]
