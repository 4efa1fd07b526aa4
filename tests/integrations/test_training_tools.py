"""PEFT, Lightning and Hugging Face's Trainer give stock's results."""

import copy

import pytest
import torch
from torch import nn

import tileformer
from support.layers import converted, run_module, stock_layer

# The tools' own advice on loaders, and their deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_trained_alike(ours, stock, initial):
    """Each parameter has moved as stock's has, to a small part of the largest move."""
    moves = [
        {name: value.cpu() - initial[name].cpu() for name, value in model.state_dict().items()}
        for model in (ours, stock)
    ]
    largest = max(move.abs().max().item() for move in moves[1].values())
    assert largest > 1e-3
    torch.testing.assert_close(*moves, atol=1e-3 * largest, rtol=0)


def with_lora(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("targets", [["linear1", "linear2"], ["self_attn"]], ids=str)
@pytest.mark.parametrize("convert_first", [False, True])
def test_lora_on_a_stack(device, targets, convert_first):
    stack = nn.TransformerEncoder(stock_layer(device), 2, enable_nested_tensor=False)
    ours = with_lora(converted(stack) if convert_first else copy.deepcopy(stack), targets)
    ours, stock = ours if convert_first else tileformer.convert(ours), with_lora(stack, targets)
    x = torch.randn(3, 20, 64, device=device)
    results = run_module(ours, x)
    assert sum("lora" in name for name in results) == 8
    torch.testing.assert_close(results, run_module(stock, x), atol=2e-4, rtol=2e-4)
    merged = ours.merge_and_unload()
    torch.testing.assert_close(merged(x), results["output 0"], atol=1e-4, rtol=1e-4)
    assert tileformer.explain(merged, x)[0].path == ("fused" if device == "cuda" else "stock")


def test_lora_on_bert(device):
    from support.huggingface import RealTokens, build, inputs_for

    bert, inputs = build("Bert", device), inputs_for("Bert", device)
    mask = inputs.pop("attention_mask")
    ours = tileformer.convert(copy.deepcopy(bert), skip_padding=True)
    results = [
        run_module(RealTokens(with_lora(model, ["query", "value"])), mask, **inputs)
        for model in (ours, bert)
    ]
    assert sum("lora" in name for name in results[0]) == 8
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


def test_lightning(device, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(lightning.LightningModule):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def training_step(self, batch, index):
            return (self.layer(batch) - batch.roll(1, 1)).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)

    stock, data = Regression(stock_layer("cpu")), torch.randn(24, 20, 64)
    ours, initial = converted(stock), copy.deepcopy(stock.state_dict())
    for model in (ours, stock):
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            deterministic="warn",
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            plugins=LightningEnvironment(),  # and do not look for a cluster
        )
        trainer.fit(model, *[torch.utils.data.DataLoader(data, 4)] * 2)
    assert_trained_alike(ours, stock, initial)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("Bert", "ForSequenceClassification"),
        ("GPT2", "LMHeadModel"),
        ("Qwen3", "ForCausalLM"),
        ("Bart", "ForConditionalGeneration"),
    ],
)
def test_the_hugging_face_trainer(device, tmp_path, family, task):
    from support.huggingface import build, fusing, inputs_for, transformers

    pytest.importorskip("accelerate")
    stock = build(family, "cpu", task)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    initial, inputs = copy.deepcopy(stock.state_dict()), inputs_for("Bert", "cpu", range(2, 18))
    tokens = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    inputs["labels"] = torch.arange(16) % 2 if family == "Bert" else tokens
    data = [{name: x[i] for name, x in inputs.items()} for i in range(16)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=device != "cuda",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.1,
        report_to=[],
        disable_tqdm=True,
    )
    losses = []
    for model in (stock, ours):
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        with fusing(device):
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert_trained_alike(ours, stock, initial)
    trainer.save_model(tmp_path / "last")
    assert_trained_alike(type(stock).from_pretrained(tmp_path / "last"), stock, initial)
