"""In every member, `HuggingFaceCache` agrees with `DynamicCache`, or refuses."""

import copy
import io
import pickle

import pytest
import torch
from transformers import cache_utils

from support.generation import CACHE, EXACT, build
from tileformer._decoding import layer_cache
from tileformer.generation import HuggingFaceCache

PROMPTS = {
    "none": ["111111111111"] * 3,
    "left": ["111111111111", "000011111111", "000000000001"],
    "right": ["111111111111", "111111110000", "100000000000"],
    "holes": ["110111101101", "011001111010", "000000000000"],
}
each_padding = pytest.mark.parametrize("padding", PROMPTS)
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def as_mask(rows, device):
    return torch.tensor([[int(digit) for digit in row] for row in rows], device=device)


class Pair:
    """One model's two caches, which are given the same calls, and the mask so far."""

    def __init__(self, device, padding=None, model=None, options=EXACT):
        self.model, self.device = model or build(device), device
        self.ours = HuggingFaceCache(self.model, 40, **options)
        self.stock = cache_utils.DynamicCache(config=self.model.config)
        self.mask = torch.zeros(3, 0, dtype=torch.long, device=device)
        if padding is not None:
            self.feed(PROMPTS[padding])

    def call(self, cache, tokens, mask):
        return self.model(tokens.to(self.device), attention_mask=mask, **{CACHE: cache}).logits

    def feed(self, rows):
        new = as_mask(rows, self.device)
        tokens, self.mask = torch.randint(1, 99, new.shape), torch.cat([self.mask, new], 1)
        ours, stock = (self.call(cache, tokens, self.mask) for cache in (self.ours, self.stock))
        promised = new.bool()
        promised[:, -1] = self.mask.any(1)  # `generate` reads it even if it is padding
        torch.testing.assert_close(ours[promised], stock[promised], atol=5e-3, rtol=0)
        assert ours.isfinite().all()
        assert self.ours.get_seq_length() == self.stock.get_seq_length() == self.mask.size(1)

    def go_on(self):
        batch = len(self.mask)
        self.feed(["1"] * batch)
        self.feed([["101", "110", "011"][b % 3] for b in range(batch)])
        self.feed([str(b % 2) for b in range(batch)])
        self.feed(["11"] * batch)

    def both(self, method, *arguments):
        for cache in (self.ours, self.stock):
            getattr(cache, method)(*arguments)

    def refuses(self, call, error, cause):
        before = contents(self.ours)
        with pytest.raises(error, match=cause):
            call()
        assert contents(self.ours) == before


def contents(cache):
    def of(layer):
        state = layer.cache.state_dict() if layer.is_initialized else {}
        rows = {name: t.tolist() for name, t in state.items() if isinstance(t, torch.Tensor)}
        return layer.get_seq_length(), rows

    return [of(layer) for layer in cache.layers]


ROWS, ONE = torch.zeros(3, 2, 1, 64), torch.ones(3, 1)
# Called with these arguments, or read, both caches give the same answer or the same kind of error.
ALIKE = {
    "__len__": (),
    "activate_past_recording": (),
    "get_compression_tail": (0,),
    "get_conv_state": (0,),
    "get_mask_sizes": (4, 1),
    "get_query_offset": (1,),
    "get_recurrent_state": (0,),
    "get_recurrent_states_to_keep": (),
    "get_seq_length": (1,),
    "has_previous_state": (),
    "increase_count": (0, 0),
    "is_recording_past": (0,),
    "update_compressed_states": (ROWS, 0, ONE, 1),
    "update_conv_state": (ROWS, 0),
    "update_indexer": (ROWS, 0),
    "update_recurrent_state": (ROWS, 0),
    **dict.fromkeys(["batch_size", "max_batch_size", "is_compileable", "is_croppable"]),
    **dict.fromkeys(["is_dummy", "is_initialized", "is_linear", "is_sliding", "offloading"]),
    "layer_class_to_replicate": None,
}
LAYERS_ALIKE = {
    "get_mask_sizes": (4,),
    "get_seq_length": (),
    **dict.fromkeys(["is_compileable", "is_croppable", "is_initialized", "is_sliding"]),
    "supports_early_init": None,
}
CAPACITY = {"get_max_length": (), "get_max_cache_shape": (), "max_cache_len": None}
REFUSED = {"__iter__": (), "offload": (0,), "prefetch": (0,), "update": (ROWS, ROWS, 0)}
LAYERS_REFUSED = {
    "offload": (),
    "prefetch": (),
    "update": (ROWS, ROWS),
    "keys": None,
    "values": None,
}
# Each has a test below. The cache's method calls the layers' of the same name.
EDITS = {"batch_repeat_interleave", "batch_select_indices", "crop", "reorder_cache", "reset"}


def use(owner, name, arguments):
    member = getattr(owner, name)
    return member if arguments is None else member(*arguments)


def outcome(owner, name, arguments):
    try:
        return use(owner, name, arguments)
    except (AttributeError, ValueError) as error:
        return type(error)


def members(instance):
    classes = [cls for cls in type(instance).__mro__ if cls.__module__.startswith("transformers")]
    special = {n for c in classes for n, m in vars(c).items() if n[:2] == "__" and callable(m)}
    public = {name for name in dir(instance) if not name.startswith("_")}
    return public | special - {"__init__", "__init_subclass__", "__repr__", "__annotate_func__"}


def test_every_member_has_been_judged():
    stock = cache_utils.DynamicCache(config=build("cpu").config)
    judged = {*ALIKE, *CAPACITY, *REFUSED, *EDITS, "early_initialization", "layers"}
    assert not members(stock) - judged
    judged = {*LAYERS_ALIKE, *CAPACITY, *LAYERS_REFUSED, *EDITS, "lazy_initialization"}
    assert not members(stock.layers[0]) - judged


@pytest.mark.parametrize("padding", [None, *PROMPTS])
def test_questions_get_the_same_answers(device, padding):
    pair = Pair(device, padding)
    for name, arguments in ALIKE.items():
        assert outcome(pair.ours, name, arguments) == outcome(pair.stock, name, arguments), name
    layers = pair.ours.layers[1], pair.stock.layers[1]
    for name, arguments in LAYERS_ALIKE.items():
        assert use(layers[0], name, arguments) == use(layers[1], name, arguments), name
    for ours, stock in ((pair.ours, pair.stock), layers):
        for name in CAPACITY.keys() & dir(stock):
            assert use(ours, name, CAPACITY[name]) == 40, name
    pair.go_on()


@each_padding
def test_the_rows_cannot_be_had_or_moved(padding):
    pair = Pair("cpu", padding)
    layer, errors = pair.ours.layers[0], (NotImplementedError, TypeError)
    for owner, refused in ((pair.ours, REFUSED), (layer, LAYERS_REFUSED)):
        for call in refused.items():
            pair.refuses(lambda o=owner, c=call: use(o, *c), errors, "HuggingFaceCache")
    pair.refuses(lambda: setattr(layer, "keys", ROWS), NotImplementedError, "`keys`")
    pair.refuses(lambda: cache_utils.DynamicCache(pair.ours), TypeError, "iterate")
    pair.go_on()


@each_padding
@pytest.mark.parametrize("count", [0, -1, -3, -6, -12, -14, -99, torch.tensor(-5)], ids=str)
def test_crop(device, padding, count):
    pair = Pair(device, padding)
    pair.feed(["11"] * 3)
    pair.both("crop", count)
    pair.mask = pair.mask[:, : max(14 + int(count), 0)]
    assert type(pair.ours.get_seq_length()) is int
    pair.go_on()


@each_padding
@pytest.mark.parametrize("count", [5, 12, 99])
def test_crop_to_a_length(device, padding, count):
    """Later releases of transformers have dropped this form."""
    pair = Pair(device, padding)
    pair.ours.crop(count)
    pair.stock.crop(min(count - 12, 0))
    pair.mask = pair.mask[:, :count]
    pair.go_on()


@each_padding
@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("batch_repeat_interleave", 1),
        ("batch_repeat_interleave", 2),
        ("batch_repeat_interleave", torch.tensor([2, 0, 3])),
        ("batch_select_indices", torch.tensor([2, -2, 0, 2])),
        ("batch_select_indices", torch.tensor([False, True, True])),
        ("batch_select_indices", [1]),
        ("batch_select_indices", slice(1, None)),
        ("reorder_cache", torch.tensor([2, 0, 1])),
        ("reorder_cache", torch.tensor([1, 1, 1], dtype=torch.int32)),
        ("reorder_cache", torch.tensor([2, 1])),
    ],
    ids=str,
)
def test_changing_the_batch(device, padding, method, argument):
    pair = Pair(device, padding)
    argument = argument.to(device) if isinstance(argument, torch.Tensor) else argument
    pair.both(method, argument)
    repeats = method == "batch_repeat_interleave"
    pair.mask = pair.mask.repeat_interleave(argument, 0) if repeats else pair.mask[argument]
    pair.go_on()


def test_a_changed_batch_keeps_its_int4_rows_and_centres(device):
    model, tokens = build(device), torch.randint(1, 99, (3, 20), device=device)
    cache = HuggingFaceCache(model, 40)
    with torch.inference_mode():
        model(tokens, **{CACHE: cache})
        before = cache.layers[1].cache.state_dict()
        cache.batch_repeat_interleave(2)
    after = cache.layers[1].cache.state_dict()
    for name in ("keys", "values", "lengths", "centres"):
        assert torch.equal(after[name], before[name].repeat_interleave(2, 1)), name
    model(tokens[:2].T[:6, :1], **{CACHE: cache})
    assert cache.layers[1].cache.lengths.tolist() == [21] * 6


@pytest.mark.parametrize(
    ("method", "argument", "error", "cause"),
    [
        ("batch_repeat_interleave", 0, ValueError, "one sequence or more"),
        ("batch_repeat_interleave", -1, RuntimeError, "negative"),
        ("batch_select_indices", torch.tensor([3]), IndexError, "out of bounds"),
        ("batch_select_indices", torch.tensor(1), ValueError, "needs a list"),
        ("reorder_cache", torch.tensor([0, 1, 3]), IndexError, "from 0 to 2"),
        ("reorder_cache", torch.tensor([3]), IndexError, "out of range"),
        ("crop", -1.5, TypeError, "integer"),
    ],
    ids=str,
)
def test_a_bad_edit_changes_nothing(device, method, argument, error, cause):
    pair = Pair(device, "holes")
    argument = argument.to(device) if isinstance(argument, torch.Tensor) else argument
    pair.refuses(lambda: getattr(pair.ours, method)(argument), error, cause)
    pair.go_on()


def test_edits_of_an_empty_cache_do_nothing(device):
    pair = Pair(device)
    pair.both("batch_repeat_interleave", 2)
    pair.both("batch_select_indices", torch.tensor([7]))
    pair.both("reorder_cache", torch.tensor([7]))
    pair.ours.crop(-3)
    assert pair.ours.layers[0].keys is pair.stock.layers[0].keys is None
    pair.go_on()


@each_padding
def test_reset(device, padding):
    pair = Pair(device, padding)
    pair.ours.reset()
    assert not pair.ours.is_initialized
    # Earlier releases of transformers fill a DynamicCache with zeros, and keep its length.
    pair.stock, pair.mask = cache_utils.DynamicCache(), pair.mask[:2, :0]
    pair.go_on()


@each_padding
@pytest.mark.parametrize("batch", [3, 1])
def test_early_initialization(device, padding, batch):
    pair = Pair(device)
    pair.both("early_initialization", batch, 2, 64, torch.float32, torch.device(device))
    assert pair.ours.is_initialized and pair.ours.get_seq_length() == 0
    pair.feed(PROMPTS[padding])
    pair.go_on()


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_padding
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_prompt_is_reused(device, padding, duplicate):
    pair = Pair(device, padding)
    prompt, before = (pair.ours, pair.stock, pair.mask), contents(pair.ours)
    for _ in range(2):
        pair.model = copy.deepcopy(pair.model)
        pair.ours, pair.stock, pair.mask = map(duplicate, prompt)
        pair.go_on()
    assert contents(prompt[0]) == before


def as_the_first_release_pickled_it(cache):
    cache = copy.deepcopy(cache)
    vars(cache).pop("_call", None)
    cache._updated_last = cache.layers[-1]
    for layer in cache.layers:
        del layer.padding, layer.knows_padding, layer.cache._layers[0].emptiness
        vars(layer).update(keys=None, values=None, awaits_attention=False)
    name = f"{type(layer).__module__}\n{type(layer).__name__}\n".encode()
    pickled = pickle.dumps(cache, protocol=2)
    assert name in pickled
    return pickle.loads(pickled.replace(name, b"tileformer.generation\n_Layer\n"))


@each_padding
def test_a_pickle_of_the_first_release_goes_on(padding):
    pair = Pair("cpu", padding)
    pair.feed(["11"] * 3)
    pair.ours = as_the_first_release_pickled_it(pair.ours)
    pair.both("crop", -1)
    pair.mask = pair.mask[:, :-1]
    wrong = torch.cat([pair.mask[:, :-1], torch.tensor([[0, 1]] * 3)], 1)
    pair.refuses(lambda: pair.call(pair.ours, ONE.long(), wrong), ValueError, "earlier tokens")
    pair.go_on()
    pair.both("crop", -13)
    pair.mask = pair.mask[:, :-13]
    pair.go_on()


def test_a_pickle_of_the_first_release_cannot_be_cropped_across_padding():
    pair = Pair("cpu", "right")
    pair.ours = as_the_first_release_pickled_it(pair.ours)
    pair.ours.crop(-2)
    mask = torch.cat([pair.mask[:, :-2], ONE.long()], 1)
    pair.refuses(lambda: pair.call(pair.ours, ONE.long(), mask), ValueError, "earlier tokens")


def dense(mask, tokens):
    return mask.bool()[:, None, None].expand(-1, 1, tokens, -1).tril(mask.size(1) - tokens)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("form", [lambda mask, _: mask, dense], ids=["2-D", "4-D"])
@pytest.mark.parametrize(
    ("padding", "changes", "cause"),
    [
        *((padding, {(0, 4): 0}, "hides token 4 of sequence 0") for padding in PROMPTS),
        ("left", {(1, 2): 1}, "shows token 2 of sequence 1"),
        ("right", {(1, 11): 1}, "shows token 11 of sequence 1"),
        ("holes", {(0, 2): 1, (0, 3): 0}, "shows token 2 of sequence 0"),
    ],
)
def test_a_mask_that_changes_the_past_is_refused(device, tokens, form, padding, changes, cause):
    pair, new = Pair(device, padding), torch.ones(3, tokens, dtype=torch.long, device=device)
    mask = torch.cat([pair.mask, new], 1)
    for place, value in changes.items():
        mask[place] = value
    pair.refuses(lambda: pair.call(pair.ours, new, form(mask, tokens)), ValueError, cause)
    pair.go_on()


@each_padding
def test_a_mask_of_the_new_tokens_alone_is_refused(device, padding):
    pair, new = Pair(device, padding), ONE.long().to(device)
    pair.refuses(lambda: pair.call(pair.ours, new, new), ValueError, "cover the 12 earlier")
    pair.go_on()


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_no_mask_after_padding_is_refused(device, padding):
    pair = Pair(device, padding)
    pair.refuses(lambda: pair.call(pair.ours, ONE.long(), None), ValueError, "was padding")
    pair.go_on()


def test_no_mask_for_each_kind_of_layer_after_padding_is_refused():
    pair, masks = Pair("cpu", "left", build("cpu", "Qwen2")), {"full_attention": None}
    pair.refuses(lambda: pair.call(pair.ours, ONE.long(), masks), ValueError, "was padding")


@each_padding
def test_other_forms_of_the_same_mask(device, padding):
    pair = Pair(device, padding)
    for form in (lambda mask: dense(mask, 3), lambda mask: torch.cat([mask, mask], 1).float()):
        tokens = torch.randint(1, 99, (3, 3))
        pair.mask = torch.cat([pair.mask, torch.ones_like(pair.mask[:, :3])], 1)
        ours, stock = (pair.call(c, tokens, form(pair.mask)) for c in (pair.ours, pair.stock))
        torch.testing.assert_close(ours, stock, atol=5e-3, rtol=0)


def test_no_mask_once_the_padding_is_gone(device):
    pair = Pair(device, "right")
    pair.both("batch_select_indices", [0, 1])
    pair.both("crop", -4)
    ours, stock = (pair.call(c, ONE[:2].long(), None) for c in (pair.ours, pair.stock))
    torch.testing.assert_close(ours, stock, atol=5e-3, rtol=0)


def test_another_batch_size_is_refused():
    pair = Pair("cpu", "left")
    pair.refuses(lambda: pair.call(pair.ours, ONE[:2].long(), None), ValueError, "2 sequences")


@pytest.mark.parametrize("padding", [None, "holes"])
def test_a_refusal_by_a_later_layer_undoes_the_earlier(device, padding):
    pair = Pair(device, padding)
    attention, new = pair.model.model.layers[1].self_attn, as_mask(["10", "01", "11"], device)
    attention.is_causal, mask = False, torch.cat([pair.mask, new], 1)
    pair.refuses(lambda: pair.call(pair.ours, new, mask), ValueError, "is_causal=False")
    attention.is_causal = True
    pair.go_on()


def test_a_failure_after_the_append_is_undone(monkeypatch):
    pair = Pair("cpu", "holes")
    with monkeypatch.context() as patch:
        patch.delattr(layer_cache.LayerCache, "_decode")
        mask = torch.cat([pair.mask, ONE.long()], 1)
        pair.refuses(lambda: pair.call(pair.ours, ONE.long(), mask), AttributeError, "_decode")
    pair.go_on()


def test_a_cache_that_an_interrupt_left_uneven_is_refused():
    pair = Pair("cpu", "none")
    hook = pair.model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pair.call(pair.ours, ONE.long(), None)
    hook.remove()
    pair.refuses(lambda: pair.call(pair.ours, ONE.long(), None), RuntimeError, "interrupted")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [["1", "1", "1"], ["1", "0", "1"]], ids=["step", "padded step"])
def test_a_deeper_model_waits_no_more_often(rows):
    def waits(layers):
        pair = Pair("cuda", "left", build("cuda", num_hidden_layers=layers))
        new = as_mask(rows, "cuda")
        mask = torch.cat([pair.mask, new], 1)
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                pair.call(pair.ours, new, mask)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(2) == waits(5) > 0
