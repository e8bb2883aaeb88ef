"""Every private name of PyTorch's that convtune uses, so that a new release breaks one file.

tests/core/test_torch_internals.py looks each of them up, and allows them nowhere else.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dispatch.python
import torch.utils._python_dispatch
import torch.utils._pytree

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
TreeSpec = torch.utils._pytree.TreeSpec
tree_flatten = torch.utils._pytree.tree_flatten
tree_leaves = torch.utils._pytree.tree_leaves
tree_map_only = torch.utils._pytree.tree_map_only
suggest_memory_format = torch._prims_common.suggest_memory_format
is_non_overlapping_and_dense = torch._prims_common.is_non_overlapping_and_dense_or_false

# Operators that exported graphs hold.
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
BATCH_NORM_INFERENCE = torch.ops.aten._native_batch_norm_legit_no_training.default
TO_COPY = torch.ops.aten._to_copy.default
NEAREST_EXACT = (
    torch.ops.aten._upsample_nearest_exact1d.vec,
    torch.ops.aten._upsample_nearest_exact2d.vec,
    torch.ops.aten._upsample_nearest_exact3d.vec,
)
UNSAFE_INDEX = torch.ops.aten._unsafe_index.Tensor
FOREACH_COPY = torch.ops.aten._foreach_copy.default
FOREACH_MUL = torch.ops.aten._foreach_mul.Scalar
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

# The attributes that every module has: all, those with its members, and those of no forward pass.
MODULE_ATTRIBUTES = tuple(vars(torch.nn.Module()))
MODULE_MEMBERS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
NOT_FOR_FORWARD = tuple(
    name
    for name in MODULE_ATTRIBUTES
    if any(word in name for word in ("backward", "state_dict", "with_kwargs", "always_called"))
)
COMPILED_MARK = "_is_torch_compile"  # torch.compile sets it on the module that it is given.

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# What every thread starts with. Any other key is a transform or a mode of the program's.
_USUAL_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(
    torch._C.DispatchKey.ADInplaceOrView
)

# Excluding this key marks a thread as inside PyTorch's own convolution, for Python and for the
# launcher alike. It changes nothing else there, as no tensor is quantized.
_STOCK_MARK = torch._C.DispatchKey.Quantized  # type: ignore[attr-defined]
in_stock_kernel = functools.partial(
    torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_STOCK_MARK)
)
is_in_stock_kernel = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _STOCK_MARK)

below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
without_dynamo = torch._compile._disable_dynamo
is_autocast_enabled = torch._C._is_any_autocast_enabled
is_under_functorch = torch._C._are_functorch_transforms_active
is_tracing = torch._C._is_tracing
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_cudnn_benchmarking = torch._C._get_cudnn_benchmark
profiler_event = torch._C._profiler._RecordFunctionFast
set_operators_recorded = torch._C._autograd._enable_record_function


def below_backend_select(keys: Any) -> Any:
    return keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def conv_allows_tf32() -> bool:
    # The older allow_tf32 getter raises once a program has used the newer switches.
    return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def wants_determinism() -> bool:
    return torch._C._get_cudnn_deterministic() or torch.are_deterministic_algorithms_enabled()


def matmul_precision(device: torch.device) -> str:
    """How torch.matmul treats float32 operands here: "ieee", "tf32" or "bf16"."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    return str(torch._C._get_fp32_precision_getter(backend, "matmul")).replace("none", "ieee")


def cpu_conv_is_exact() -> bool:
    """False once the user has let oneDNN round float32 operands."""
    return torch._C._get_fp32_precision_getter("mkldnn", "conv") in ("none", "ieee")


def snapshot() -> tuple[object, ...]:
    """Everything that, once changed, calls for another decision or other result strides."""
    return (
        conv_allows_tf32(),
        cpu_conv_is_exact(),
        wants_determinism(),
        is_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
    )


@contextlib.contextmanager
def deterministic_cudnn() -> Iterator[None]:
    before = torch._C._get_cudnn_deterministic()
    torch._C._set_cudnn_deterministic(True)
    try:
        yield
    finally:
        if not before:  # Of two threads, the second must not leave it on.
            torch._C._set_cudnn_deterministic(False)


def is_warming_up_for_a_graph() -> bool:
    """In torch.compile's one run before a capture, for which it clears this flag."""
    is_set = getattr(torch._C, "_cuda_get_conv_benchmark_empty_cache", None)  # CUDA builds only.
    return is_set is not None and not is_set()


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_stream(device_index: int) -> int:
    """The address, without the cost of making a torch.cuda.Stream."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def device_waits() -> dict[str, Callable[..., None]]:
    """What torch.cuda.synchronize and torch.accelerator.synchronize call, by name."""
    names = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
    return {name: getattr(torch._C, name) for name in names if hasattr(torch._C, name)}


def set_device_wait(name: str, wait: Callable[..., None]) -> None:
    setattr(torch._C, name, wait)


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def may_be_recomputed() -> bool:
    """Whether a backward pass may run this call again, as it does under a checkpoint.

    A checkpoint is made of hooks on saved tensors, or else is an autograd.Function, whose forward
    runs with forward-mode gradients off. A compiled training step is such a Function too.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_profiler_on() -> bool:
    # The first is for a profiler of all threads, and the second for one started from C++.
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspends this thread's function modes, dispatch modes and transforms."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            mode = torch._C._pop_torch_function_stack()
            stack.callback(torch._C._push_on_torch_function_stack, mode)
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        included = torch._C._dispatch_tls_local_include_set() & _USUAL_KEYS
        with torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set()):
            yield


@contextlib.contextmanager
def without_jit_trace() -> Iterator[None]:
    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def unregister(library: torch.library.Library) -> None:
    torch.library.Library._destroy(library)


def is_faking() -> bool:
    """Whether this thread traces with fake tensors. torch.compiler.is_exporting() is for all."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_fake_of(fake: object, real: object) -> bool:
    if not (isinstance(fake, torch._subclasses.FakeTensor) and isinstance(real, torch.Tensor)):
        return False
    return fake.fake_mode.from_tensor(real, static_shapes=True) is fake


def has_modes() -> bool:
    """Whether something in this thread traces or transforms PyTorch's operations."""
    return bool(torch._C._len_torch_dispatch_stack()) or is_tracing() or is_under_functorch()


def fake_mode_of(value: Any) -> Any:
    """None for real tensors."""
    fakes = (x for x in tree_leaves(value) if isinstance(x, torch._subclasses.FakeTensor))
    return next((fake.fake_mode for fake in fakes), None)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def with_python_dispatcher() -> contextlib.AbstractContextManager[None]:
    """Symbolic sizes need it."""
    return torch._dispatch.python.enable_python_dispatcher()


def outside_of_compiling() -> contextlib.AbstractContextManager[Any]:
    return torch._guards.tracing(None)


def inductor_decompositions() -> Any:
    """Only while Inductor is running."""
    return torch._inductor.decomposition.select_decomp_table()


def wrap_inductor_backend(wrapper: Callable[..., Any]) -> None:
    """The wrapper takes the original method, then its arguments."""
    backend: Any = torch._TorchCompileInductorWrapper
    backend.__call__ = functools.partialmethod(functools.partial(wrapper, backend.__call__))


def may_alias_or_write(operator: Any) -> bool:
    """Whether it is made of other operators, and only those tell if it does."""
    if not operator._can_decompose():
        return False
    has_alias = any(each.alias_info for each in schema_of(operator).arguments)
    return has_alias or torch.Tag.maybe_aliasing_or_mutating in operator.tags


@contextlib.contextmanager
def quick_and_guarded_symbols() -> Iterator[None]:
    """Each assumption about a size gets a guard, and a group norm is not traced step by step.

    Those steps take a third of the time that an image decoder's export does.
    """
    import torch._subclasses.fake_impls
    import torch.fx.experimental._config

    def group_norm(mode: Any, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        weight, _bias, batch, _channels, _pixels, groups, _eps = rest
        like = weight if weight is not None and x.device.type == "cpu" else x
        with mode:
            return torch.empty_like(x), *(like.new_empty([batch, groups]) for _ in range(2))

    shortcuts = torch._subclasses.fake_impls.get_fast_op_impls()
    config: Any = torch.fx.experimental._config
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(backed_size_oblivious=False))
        if shortcuts.setdefault(torch.ops.aten.native_group_norm.default, group_norm) is group_norm:
            stack.callback(shortcuts.pop, torch.ops.aten.native_group_norm.default)
        yield


def assume_constant_result(function: Callable[..., int]) -> Callable[..., int]:
    """As torch.compiler's, but without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile_alone(function: Callable[..., Any]) -> None:
    """torch.compile starts no graph at this function, but may trace into it and its callees."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def guard_compiled_code(holds: Callable[[], bool], reason: str) -> None:
    """While torch.compile traces: its result is used only as long as `holds` says so."""
    import torch._dynamo.guards
    import torch._dynamo.source

    def add(builder: Any, guard: object) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [reason], {"holds": holds})

    if torch._guards.TracingContext.try_get() is not None:
        torch._dynamo.guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(add))


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def hooks_after_loading(module: torch.nn.Module) -> dict[int, Callable[..., object]]:
    return module._load_state_dict_post_hooks


def write_counters(tensor: torch.Tensor) -> list[Callable[[], int]]:
    """What they return changes with a write in place, and with an assignment to `data`."""
    version = [] if tensor.is_inference() else [functools.partial(getattr, tensor, "_version")]
    return [*version, tensor.data_ptr] if torch._C._has_storage(tensor) else [*version]


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
