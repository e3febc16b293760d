"""Launches the C++ kernels of the ops with a recurrent state.

What a token's update needs is computed first, once, in a launch over the rows. That is also the
form in which a draft is logged, and it has the size of the op's raw inputs.
"""

from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cpu.arguments import Value
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import conv as conv_ops
from llm_engine.backends.ops import delta_rule as delta_ops
from llm_engine.backends.ops import scans as ops
from llm_engine.backends.ops import state_space as ssm_ops
from llm_engine.backends.states import LayerState


@ops.plan_scans.register("cpu")
def plan_scans(
    backend: CpuBackend,
    batch: Batch,
    state: SlotState,
    scanned: Tensor,
    stops: Tensor,
    scans: Tensor,
) -> None:
    backend.launcher.launch(
        "plan_scans", batch.slots, batch, state, scanned=scanned, stops=stops, scans=scans
    )


@conv_ops.causal_conv.register("cpu")
def causal_conv(
    backend: CpuBackend,
    x: Tensor,
    batch: Batch,
    state: LayerState,
    conv: conv_ops.Conv,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    if gates is not None:
        (gated,) = _like(backend, x)
        backend.launcher.launch("gate_inputs", x, out=gated, x=x, gate=gates[0])
        x = gated
    inputs = {"x": x, "gate": gates and gates[1]}
    shape = len(conv.weight) - 1, x.shape[1]
    return _scan(backend, "causal_conv", x, batch, state, conv, shape, **inputs)


@ssm_ops.selective_scan.register("cpu")
def selective_scan(
    backend: CpuBackend,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    batch: Batch,
    state: LayerState,
    ssm: ssm_ops.SelectiveSsm,
) -> Tensor:
    inputs = {"x": x, "dt": dt, "b": b, "c": c, "gate": gate}
    shape = len(ssm.rates), x.shape[1]
    return _scan(backend, "selective_scan", x, batch, state, ssm, shape, **inputs)


@ssm_ops.ssd_scan.register("cpu")
def ssd_scan(
    backend: CpuBackend,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    batch: Batch,
    state: LayerState,
    ssd: ssm_ops.Ssd,
) -> Tensor:
    values, decays = _like(backend, x, dt)
    inputs = {"x": x, "values": values, "decays": decays}
    backend.launcher.launch("ssd_inputs", x, ssd, dt=dt, **inputs)
    shape = ssd.state_size, ssd.head_size
    return _scan(backend, "ssd_scan", x, batch, state, ssd, shape, b=b, c=c, **inputs)


@delta_ops.delta_rule.register("cpu")
def delta_rule(
    backend: CpuBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor,
    batch: Batch,
    state: LayerState,
    rule: delta_ops.DeltaRule,
) -> Tensor:
    queries, keys, decays, strengths = _like(backend, q, k, dt, beta)
    inputs = {"queries": queries, "keys": keys, "decays": decays, "strengths": strengths}
    backend.launcher.launch(
        "delta_inputs", q, rule, q=q, k=k, dt=dt, beta=beta, eps=delta_ops.L2_EPS, **inputs
    )
    shape = rule.key_size, rule.value_size
    return _scan(backend, "delta_rule", v, batch, state, rule, shape, values=v, **inputs)


def _like(backend: CpuBackend, *tensors: Tensor) -> list[Tensor]:
    return [backend.launcher.activations(x, x.shape[1]) for x in tensors]


def _scan(
    backend: CpuBackend,
    op: str,
    like: Tensor,
    batch: Batch,
    state: LayerState,
    parameters: object,
    shape: tuple[int, int],
    /,
    **inputs: Value,
) -> Tensor:
    """Launches a `ScanOp` whose heads each have a state of this `shape`, and logs the drafts."""
    launcher, (out,) = backend.launcher, _like(backend, like)
    inputs |= {"out": out, "depth": shape[0], "head_size": shape[1], "threads": launcher.threads}
    for writes_log in (False, True) if state.log_stride else (False,):
        launcher.launch(op, batch.slots, state, parameters, writes_log=writes_log, **inputs)
    return out
