// A dispatch entry, and how it runs. integrations/torch/dispatch.py writes them.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/convolution_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/bit_cast.h>
#include <dlfcn.h>

#include <map>
#include <vector>

#include "program.h"

namespace convtune {

using at::IntArrayRef;
using at::Tensor;
using c10::IValue;
using Words = std::vector<Word>;
using Arguments = c10::ArrayRef<IValue>;
using Results = c10::SmallVector<Tensor, 3>;

struct Reader {
  const Tensor& encoded;
  const Word* next = encoded.const_data_ptr<Word>();
  Word word() { return *next++; }
  Words list() {
    const Word count = word();
    next += count;
    return Words(next - count, next);
  }
  template <class Item>
  std::vector<Item> items() {
    std::vector<Item> read;
    for (Word count = word(); count; --count) read.emplace_back(*this);
    return read;
  }
};

struct Input {
  Word slot, argument;

  explicit Input(Reader& in) : slot(in.word()), argument(in.word()) {}
};

// A tensor that each call allocates: a result for a slot, or a copy of an argument.
struct Buffer {
  Word at;
  at::ScalarType dtype;
  Words sizes, strides;

  explicit Buffer(Reader& in)
      : at(in.word()), dtype(at::ScalarType(in.word())), sizes(in.list()), strides(in.list()) {}
};
static_assert(Word(at::kChar) == 1 && Word(at::kHalf) == 5 && Word(at::kFloat) == 6 &&
              Word(at::kDouble) == 7 && Word(at::kBFloat16) == 15);

struct Step {
  Tensor owner;  // Keeps the program alive. Undefined leaves this result to the caller.
  const Word* program = nullptr;  // Null for a plain forward convolution that PyTorch won.
  Word workspace_bytes = 0, slots = STREAM + 1;
  Word bias = -1;  // The argument that has yet to be added to the program's result.
  std::vector<Input> inputs;  // a and b come first,
  std::vector<Buffer> outputs;  // and `out` does.
  Words stride, padding, dilation;
  Word groups = 0;

  explicit Step(Reader& in) {
    if (!in.word()) return;
    owner = in.encoded;
    program = reinterpret_cast<const Word*>(in.word());
    workspace_bytes = in.word();
    slots = in.word();
    bias = in.word();
    inputs = in.items<Input>();
    outputs = in.items<Buffer>();
    stride = in.list();
    padding = in.list();
    dilation = in.list();
    groups = in.word();
  }
};

struct DispatchEntry {
  std::vector<Buffer> copies;
  std::vector<Step> steps;

  DispatchEntry() = default;
  explicit DispatchEntry(Reader in) : copies(in.items<Buffer>()), steps(in.items<Step>()) {}

  const Step* step(size_t index) const {
    return index < steps.size() && steps[index].owner.defined() ? &steps[index] : nullptr;
  }
};

int32_t (*current_cuda_stream)(int32_t device, void** stream) = nullptr;

// For good: a CUDA graph may refer to kernels that the step's plan owns.
void keep_if_captured(const Step& step, void* stream) {
  static const auto is_capturing = reinterpret_cast<int (*)(void* stream, int* status)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuStreamIsCapturing"));
  int status = 0;
  if (!stream || !is_capturing || is_capturing(stream, &status) || !status) return;
  static std::mutex mutex;
  static auto& kept = *new std::map<const void*, Tensor>;
  const std::lock_guard lock(mutex);
  kept.emplace(step.program, step.owner);
}

Word address(const Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<Word>(tensor.const_data_ptr()) : 0;
}

// For CUDA, c10::GetAllocator keeps the built-in allocator after a program has plugged in its own.
c10::Allocator* allocator_for(c10::Device device) {
  if (device.is_cuda()) return at::detail::getCUDAHooks().getCUDADeviceAllocator();
  return c10::GetAllocator(device.type());
}

// Straight from the allocator: two trips through the dispatcher cost about as much as a launch.
Tensor allocate(const Buffer& buffer, c10::Device device) {
  const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_strided_generic(buffer.sizes, buffer.strides, allocator_for(device), keys,
                                           buffer.dtype);
}

Tensor copied(const Tensor& given, const Buffer& into) {
  const auto options = given.options().dtype(into.dtype);
  return given.new_empty_strided(into.sizes, into.strides, options).copy_(given);
}

// The arguments as the steps need them. `kept` holds them if any had to be copied.
Arguments arrange(const DispatchEntry& entry, Arguments given, std::vector<IValue>& kept) {
  if (entry.copies.empty()) return given;
  kept = given.vec();
  for (const Buffer& copy : entry.copies) kept[copy.at] = copied(given[copy.at].toTensor(), copy);
  return kept;
}

// As in torch_internals.py: while it is excluded, the hooks below aten::convolution pass calls on.
constexpr c10::DispatchKey STOCK_MARK = c10::DispatchKey::Quantized;

Tensor by_pytorch(const Step& step, Arguments arguments) {
  const c10::impl::ExcludeDispatchKeyGuard in_stock_kernel(STOCK_MARK);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor out = at::native::convolution(
      arguments[step.inputs[0].argument].toTensor(), arguments[step.inputs[1].argument].toTensor(),
      step.bias < 0 ? Tensor() : arguments[step.bias].toTensor(), step.stride, step.padding,
      step.dilation, false, at::DimVector(step.stride.size(), 0), step.groups);
  const Buffer& wanted = step.outputs[0];
  if (out.strides() == IntArrayRef(wanted.strides)) return out;
  for (Word axis = 0; axis < out.dim(); ++axis) {
    if (out.size(axis) > 1 && out.stride(axis) != wanted.strides[axis]) return copied(out, wanted);
  }
  return out.as_strided(wanted.sizes, wanted.strides);
}

// The step's outputs. None if the program fails.
Results run(const Step& step, Arguments arguments) {
  const c10::Device device = arguments[0].toTensor().device();
  const c10::DeviceGuard guard(device);
  Results results;
  if (!step.program) {
    results.push_back(by_pytorch(step, arguments));
    return results;
  }
  c10::SmallVector<Word, 16> slots(step.slots, 0);
  for (const Input& input : step.inputs) {
    const IValue& value = arguments[input.argument];
    slots[input.slot] = value.isTensor() ? address(value.toTensor())
                                         : c10::bit_cast<uint32_t>(float(value.toDouble()));
  }
  for (const Buffer& output : step.outputs) {
    slots[output.at] = address(results.emplace_back(allocate(output, device)));
  }
  c10::DataPtr workspace;
  if (step.workspace_bytes) workspace = allocator_for(device)->allocate(step.workspace_bytes);
  void* stream = nullptr;
  if (device.is_cuda() && current_cuda_stream(device.index(), &stream)) return {};
  slots[WORKSPACE] = reinterpret_cast<Word>(workspace.get());
  slots[STREAM] = reinterpret_cast<Word>(stream);
  const Outcome outcome = execute(step.program, std::max<Word>(device.index(), 0), &slots[A]);
  keep_if_captured(step, stream);
  if (outcome.status) return {};
  if (step.bias >= 0) {
    const Tensor& bias = arguments[step.bias].toTensor();
    const Word shape[] = {bias.numel(), 1, 1, 1};
    results[0].add_(bias.view(IntArrayRef(shape, results[0].dim() - 1)));
  }
  return results;
}

}  // namespace convtune
