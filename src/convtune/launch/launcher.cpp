// The hot path: what Python calls to put the kernels of cpp/ in place.
//
// A call is looked up by everything that can change its plan. A known one is launched from here.
// Any other goes to Python, which answers it and may hand back an entry for the next time. So does
// a call whose entry fails: every fallback lives in Python.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <torch/library.h>

#include "cpp/convolution.h"
#include "cpp/operators.h"
#include "cpp/shortcut.h"

using namespace convtune;

namespace {

torch::Library* hooks = nullptr;

// PyTorch warns that one of its kernels is being overridden.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED void convtune_execute(const Word* program, Word device, const Word* bases, Outcome* out) {
  *out = execute(program, device, bases);
}

EXPORTED void convtune_install(decltype(current_cuda_stream) stream_getter) {
  current_cuda_stream = stream_getter;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  hooks = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    hooks->impl("convolution", torch::dispatch(key, TORCH_FN(convolution)));
    hooks->impl("convolution_backward", torch::dispatch(key, TORCH_FN(convolution_backward)));
    hooks->impl("_convolution", torch::dispatch(key, TORCH_FN(traced_convolution)));
  }
  const auto key = c10::DispatchKey::BackendSelect;
  hooks->impl("cudnn_convolution", torch::dispatch(key, TORCH_FN(cudnn_convolution)));
  hooks->impl("cudnn_convolution_transpose", torch::dispatch(key, TORCH_FN(through_cudnn<true>)));
}

EXPORTED void convtune_uninstall() {
  delete std::exchange(hooks, nullptr);
}

// These kernels stay, as the operators need no enable(). Called with the GIL. Returns the shortcut,
// which the two types outlive, or None if there is no `wrap`.
EXPORTED PyObject* convtune_install_operator(const char* name, const char* miss_handler,
                                             const char* kinds, int has_derivative,
                                             decltype(current_cuda_stream) stream_getter,
                                             PyObject* tensor_type, PyObject* parameter_type,
                                             decltype(shortcut::wrap) wrap) {
  using c10::DispatchKey;
  using torch::CppFunction;
  static auto& operators = *new std::map<std::string, Operator>;
  static auto& ours = *new torch::Library(torch::Library::IMPL, "convtune", {}, __FILE__, __LINE__);
  const std::string qualified = std::string("convtune::") + name;
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), "");
  const Operator described{miss_handler, kinds, handle.schema().returns().size()};
  const Operator& op = operators.try_emplace(miss_handler, described).first->second;
  current_cuda_stream = stream_getter;
  for (const auto key : {DispatchKey::CPU, DispatchKey::CUDA}) {
    auto kernel = CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op));
    ours.impl(name, torch::dispatch(key, std::move(kernel)));
  }
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    if (!has_derivative) break;
    ours.impl(name, torch::dispatch(key, CppFunction::makeFromBoxedFunction<autograd_kernel>()));
  }
  if (!wrap) return shortcut::none();
  shortcut::tensor_type = tensor_type;
  shortcut::parameter_type = parameter_type;
  shortcut::impl_attribute = PyUnicode_InternFromString("_cdata");
  shortcut::wrap = wrap;
  const shortcut::Owned op_address(PyLong_FromVoidPtr(&op));
  return PyCFunction_NewEx(&shortcut::definition, op_address.get(), nullptr);
}

EXPORTED void convtune_reset(int is_enabled) {
  ++generation;
  table.clear();
  dynamic_layers.clear();
  enabled = is_enabled;
}
