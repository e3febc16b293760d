"""Every declared op against its reference, and how ops are declared, registered and bound."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from llm_engine import LLM, SamplingParams
from llm_engine.backends import registry
from llm_engine.backends.contract import Backend
from llm_engine.backends.cpu import CpuBackend
from llm_engine.backends.drafting import DraftOps
from llm_engine.backends.ops import ExampleInputs, op
from llm_engine.backends.ops import attention as attention_ops
from llm_engine.backends.ops import rows as row_ops
from llm_engine.backends.ops.examples import SEQUENCES
from llm_engine.backends.ops.registry import declared_ops, import_modules
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.layers.attention import ContextParallelGroup
from llm_engine.layers.mixer import Mixer
from llm_engine.models.llama import Llama
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

import_modules("llm_engine.backends.ops")
OPS = [each for each in declared_ops() if each.reference.__module__.startswith("llm_engine.")]
SLOTS = range(len(SEQUENCES))
SMALL = {"kv_cache_memory_bytes": 2**20, "max_num_seqs": 2}
GREEDY = SamplingParams(temperature=0, max_tokens=8)


def run(declared, example, backend, slots, put):
    """Returns the example's results, having seen it call the op."""
    given = ExampleInputs(backend, slots)
    given.put = lambda tensor, dtype=None: put(backend, tensor, dtype)
    holder = backend if declared.owner == "backend" else backend.drafting
    with mock.patch.object(holder, declared.name, wraps=declared.bind(backend)) as kernel:
        results = [given.read(result) for result in example(given)]
    assert kernel.called
    assert results
    return results


def check(declared, ours, reference, put, rounding=None):
    assert declared.examples, f"{declared.name} has no example"
    for example in declared.examples:
        together = run(declared, example, ours, SLOTS, put)
        expected = run(declared, example, reference, SLOTS, put)
        alone = zip(*(run(declared, example, ours, [slot], put) for slot in SLOTS), strict=True)
        # With 16-bit weights, keys are fp16 and may round either way; so may a GPU's activations.
        rounding = rounding or (1e-5 if ours.dtype == torch.float32 else 1e-3)
        tolerance = rounding + 4 * torch.finfo(ours.activation_dtype).eps
        for got, wanted, parts in zip(together, expected, alone, strict=True):
            near = tolerance if got.is_floating_point() else 0
            assert_close(got, wanted, atol=near, rtol=near, check_dtype=not near, msg=str)
            assert torch.equal(torch.cat(parts), got), f"{declared.name} depends on the batch"


@pytest.mark.parametrize("declared", OPS, ids=lambda each: each.name)
def test_each_kernel_equals_its_reference_and_gives_the_same_bits_alone(backends, put, declared):
    for dtype in (torch.float32, torch.bfloat16):
        ours, reference = backends(dtype, max_num_seqs=4, max_num_batched_tokens=64)
        # Not just a method: `Backend` has the references of a few ops as defaults.
        assert ours.identity.split()[0] in declared.kernels
        check(declared, ours, reference, put)


@pytest.fixture
def declare():
    """The decorator `op`, for ops that are forgotten after the test."""
    classes = ReferenceBackend, CpuBackend
    before = [set(vars(cls)) for cls in classes]
    with (
        mock.patch.dict("llm_engine.backends.ops.registry._ops"),
        mock.patch.dict("llm_engine.backends.ops.registry._classes"),
    ):
        yield op
    for cls, names in zip(classes, before, strict=True):
        for name in vars(cls).keys() - names:
            delattr(cls, name)


def make(kind, **settings):
    return kind(EngineSettings(**settings), torch.float32)


def halve(backend, x):
    """Halves `x` in place."""
    x /= 2


def test_a_plugins_op_reaches_backends_and_their_subclasses_whenever_those_are_defined(declare):
    class Earlier(CpuBackend):
        pass

    halved = declare(halve)
    halved.register("cpu")(lambda backend, x: backend.launcher.launch("scale", x, x=x, factor=0.5))
    halved.register("own")(lambda backend, x: x.fill_(7))

    class Own(Earlier, name="own"):
        pass

    class Later(Own):
        pass

    class WithMethod(Own):
        def halve(self, x):
            super().halve(x)
            x += 1

    results = {ReferenceBackend: 2, CpuBackend: 2, Earlier: 2, Own: 7, Later: 7, WithMethod: 8}
    for kind, expected in results.items():
        halved.bind(backend := make(kind))(x := torch.full((1, 1), 4.0))
        backend.synchronize()
        assert x.item() == expected


@pytest.mark.parametrize(
    ("factor", "complaint"),
    [(lambda x: 0.51, "not close"), (lambda x: 0.5 + 1e-7 * len(x), "depends on the batch")],
)
def test_a_wrong_kernel_is_noticed(declare, put, factor, complaint):
    halved, pair = declare(halve), (make(CpuBackend), make(ReferenceBackend))
    halved.register("cpu")(lambda backend, x: backend.scale(x, factor(x)))
    with pytest.raises(AssertionError, match="halve has no example"):
        check(halved, *pair, put)

    @halved.example
    def _(given):
        halved.bind(given.backend)(x := given.per_token(5))
        return [x]

    with pytest.raises(AssertionError, match=complaint):
        check(halved, *pair, put)


@dataclass(frozen=True)
class Halved(Mixer):
    """Attention, and then an op that the engine does not have."""

    attention: Mixer
    halve: Callable
    caches = property(lambda self: self.attention.caches)
    parameters = property(lambda self: self.attention.parameters)

    def __call__(self, x, batch):
        self.halve(out := self.attention(x, batch))
        return out


def test_a_layer_with_a_new_op_runs_only_once_it_has_a_kernel(declare, tiny, monkeypatch):
    def logprobs(backend):
        llm = LLM(tiny(), backend=backend, dtype="float32", **SMALL)
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
        (result,) = llm.generate([1, 2, 3], params, use_tqdm=False)
        return result.outputs[0].cumulative_logprob

    def mixer(model, block, index):
        attention = model.attention(block / "self_attn", index)
        return Halved(block.backend, index, attention, halved.bind(block.backend))

    plain, halved = logprobs("cpu"), declare(halve)
    monkeypatch.setattr(Llama, "mixer", mixer)
    with pytest.raises(SetupError, match=r"backend 'cpu \(.+\)' lacks the op 'halve'"):
        logprobs("cpu")  # the reference never stands in
    halved.register("cpu")(lambda backend, x: backend.scale(x, 0.5))
    captured = logprobs("cpu")
    assert captured == pytest.approx(logprobs("reference"), abs=1e-4)
    assert captured != pytest.approx(plain, abs=1e-2)


def test_nothing_is_replaced_by_accident(declare):
    def upload(backend, x):
        pass

    def linear(backend, x):
        pass

    with pytest.raises(SetupError, match=r"would replace ReferenceBackend\.upload"):
        declare(upload)
    with pytest.raises(SetupError, match=r"'linear' is declared by both .*ops\.linear and"):
        declare(linear)
    with pytest.raises(SetupError, match="already has a kernel for the backend 'cpu'"):
        row_ops.add.register("cpu")(print)
    with pytest.raises(SetupError, match="Both CpuBackend and Twin are named 'cpu'"):
        type("Twin", (CpuBackend,), {}, name="cpu")


def test_a_registered_cache_op_turns_off_the_scales_that_a_backend_inherits(declare):
    class Own(ReferenceBackend, name="own"):
        pass

    assert Own.has_kv_scales
    with mock.patch.dict(attention_ops.attention.kernels):
        attention_ops.attention.register("own")(print)
    assert (Own.has_kv_scales, ReferenceBackend.has_kv_scales) == (False, True)


def from_scratch(*lacking):
    """Returns a subclass of `Backend` that has only the ops that it must, as plain methods."""
    oracle = make(ReferenceBackend)

    def method(name):
        return lambda self, *arguments: getattr(oracle, name)(*arguments)

    needed = {each.name for each in OPS if each.name in vars(Backend) and not each.feature}
    methods = {name: method(name) for name in needed - {"scale", "angles", *lacking} | {"pack"}}
    return type("Bare", (Backend,), methods | {"device": oracle.device, "identity": "bare"})


@pytest.fixture
def start(tiny, monkeypatch):
    """Starts an engine on a class of backend."""

    def start(kind, **settings):
        installed = mock.MagicMock(names={"own"})
        installed["own"].load.return_value = kind
        with monkeypatch.context() as patch:
            patch.setattr(registry, "entry_points", lambda group: installed)
            return LLM(tiny(), backend="own", **SMALL, **settings)

    return start


def test_a_backend_of_plain_methods_generates_and_may_bring_its_own_drafting(start):
    calls = []

    class Drafting(type(ReferenceBackend.drafting)):
        def match(self, *arguments):
            calls.append(arguments)
            super().match(*arguments)

    class Speculating(from_scratch()):
        def __init__(self, settings, dtype):
            super().__init__(settings, dtype)
            self.drafting = Drafting()

    def tokens(kind, **settings):
        (result,) = start(kind, **settings).generate([1, 2, 1, 2, 1], GREEDY, use_tqdm=False)
        return result.outputs[0].token_ids

    speculated = tokens(Speculating, speculative_config={"method": "ngram", "adaptive": False})
    assert tokens(from_scratch()) == speculated == tokens(ReferenceBackend)
    assert calls


def test_a_missing_op_stops_start_up_with_its_name(start):
    with pytest.raises(SetupError, match="backend 'bare' lacks the op 'logprobs'"):
        start(from_scratch("logprobs"))
    assert type(from_scratch().drafting) is DraftOps
    with pytest.raises(SetupError, match="backend 'bare' lacks the op 'match'"):
        start(from_scratch(), speculative_config={"method": "ngram"})
    with pytest.raises(SetupError, match=r"'bare' lacks context parallelism.*'reweigh'"):
        ContextParallelGroup(make(from_scratch()), None, (1, 1))


def test_the_cpu_backend_imports_no_triton():
    script = "import sys, llm_engine.backends.cpu; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
