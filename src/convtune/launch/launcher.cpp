// The hot path: what Python calls to put the kernels of cpp/ in place.
//
// A call is looked up by everything that can change its plan. A known one is launched from here.
// Any other goes to Python, which answers it and may hand back a route for the next time. So does
// a call whose route fails: every fallback lives in Python.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <torch/library.h>

#include "cpp/convolution.h"
#include "cpp/fused.h"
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
  std::array<Word, SLOTS> slots = {};
  std::copy(bases, bases + SLOTS - A, slots.begin() + A);
  *out = execute(program, device, slots);
}

EXPORTED void convtune_install(decltype(current_cuda_stream) stream_getter) {
  current_cuda_stream = stream_getter;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  hooks = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    hooks->impl("convolution", torch::dispatch(key, TORCH_FN(convolution)));
    hooks->impl("convolution_backward", torch::dispatch(key, TORCH_FN(convolution_backward)));
  }
}

EXPORTED void convtune_uninstall() {
  delete std::exchange(hooks, nullptr);
}

// These stay: the operators are convtune's own, and need no enable().
EXPORTED void convtune_install_fused(decltype(current_cuda_stream) stream_getter) {
  using c10::DispatchKey;
  using torch::CppFunction;
  current_cuda_stream = stream_getter;
  auto& ours = *new torch::Library(torch::Library::IMPL, "convtune", {}, __FILE__, __LINE__);
  for (const auto key : {DispatchKey::CPU, DispatchKey::CUDA}) {
    for (const char* name : {"fused_conv", "fused_conv_inference"}) {
      ours.impl(name, torch::dispatch(key, CppFunction::makeFromBoxedFunction<fused_conv>()));
    }
  }
  for (const auto key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    ours.impl("fused_conv",
              torch::dispatch(key, CppFunction::makeFromBoxedFunction<fused_conv_autograd>()));
  }
}

EXPORTED void convtune_reset(int is_enabled) {
  ++generation;
  routes.clear();
  streams.clear();
  fused_routes.clear();
  enabled = is_enabled;
}

// Called with the GIL. The two types outlive the function that is returned.
EXPORTED PyObject* convtune_shortcut(PyObject* tensor_type, PyObject* parameter_type,
                                     decltype(shortcut::wrap) wrap) {
  shortcut::tensor_type = tensor_type;
  shortcut::parameter_type = parameter_type;
  shortcut::impl_attribute = PyUnicode_InternFromString("_cdata");
  shortcut::wrap = wrap;
  return PyCFunction_NewEx(&shortcut::definition, nullptr, nullptr);
}
