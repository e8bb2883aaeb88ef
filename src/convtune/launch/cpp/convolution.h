// Stands in for aten::convolution and aten::convolution_backward, and for the operators below the
// first where a program calls them itself.

#pragma once

#include <ATen/ops/_convolution_native.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/ops/cudnn_convolution_ops.h>
#include <ATen/ops/cudnn_convolution_transpose_ops.h>

#include "table.h"

namespace convtune {

// A layer whose sizes keep changing. Python sees its calls only while the budget has credit.
struct DynamicShapeState {
  Tensor owner;
  const volatile double* even_at;

  explicit DynamicShapeState(Reader in)
      : owner(in.encoded), even_at(reinterpret_cast<double*>(in.word())) {}
};

Table<DynamicShapeState>& dynamic_layers = *new Table<DynamicShapeState>;

// Null if Python has to be asked.
template <class Layer>
std::shared_ptr<const DispatchEntry> entry_for(const Signature& signature, const Layer& layer) {
  if (auto entry = table.find(signature)) return entry;
  const auto state = dynamic_layers.find(layer());
  if (!state || now() > *state->even_at * 1e9 || may_be_recomputed()) return nullptr;
  if (auto entry = table.find(signature, /*even_expired=*/true)) return entry;
  static const auto& all_by_pytorch = *new auto(std::make_shared<const DispatchEntry>());
  return all_by_pytorch;
}

// torch.jit.trace records what these operators call, and would see nothing of a program.
bool is_left_to_pytorch() {
  return !enabled || c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// cuDNN's operators have entries of their own, as their strides and errors can differ.
enum Kind : Word { FORWARD, BACKWARD, CUDNN };

template <class Stock>
Tensor forward(Kind kind, const Stock& by_pytorch, const Tensor& input, const Tensor& weight,
               const Tensor& bias, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
               bool transposed, IntArrayRef output_padding, Word groups) {
  const Signature signature(kind, input, weight, bias, stride, padding, dilation, transposed,
                            output_padding, groups);
  const auto layer = [&] {
    return Signature(kind, weight, stride, padding, dilation, transposed, output_padding, groups);
  };
  if (const auto entry = entry_for(signature, layer)) try {
    const Step* step = entry->step(0);
    if (!step) return by_pytorch();
    std::vector<IValue> kept;
    Results results = run(*step, arrange(*entry, {input, weight, bias}, kept));
    if (!results.empty()) return std::move(results[0]);
  } catch (const c10::OutOfMemoryError&) {  // Python has ways that need less.
  }
  const auto answer =
      ask_python(kind == CUDNN ? "convtune::serve_cudnn_convolution" : "convtune::serve_convolution",
                 {input, weight, bias.defined() ? IValue(bias) : IValue(), stride, padding, dilation,
                  transposed, output_padding, groups});
  table.remember(signature, answer[1]);
  dynamic_layers.remember(layer(), answer[2]);
  return answer[0].toTensor();
}

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                   IntArrayRef output_padding, Word groups) {
  const auto by_pytorch = [&] {
    const c10::impl::ExcludeDispatchKeyGuard in_stock_kernel(STOCK_MARK);
    return at::native::convolution(input, weight, bias, stride, padding, dilation, transposed,
                                   output_padding, groups);
  };
  if (is_left_to_pytorch()) return by_pytorch();
  return forward(FORWARD, by_pytorch, input, weight, bias.value_or(Tensor()), stride, padding,
                 dilation, transposed, output_padding, groups);
}

bool wants_determinism() {
  return at::globalContext().deterministicCuDNN() || at::globalContext().deterministicAlgorithms();
}

// As in aten.py. Plans follow the global flags, so those must give what the call's own ask for.
bool is_served(const Tensor& input, bool deterministic, bool cudnn_enabled, bool allow_tf32) {
  if (c10::impl::tls_is_dispatch_key_excluded(STOCK_MARK) || is_left_to_pytorch()) return false;
  if (deterministic && !wants_determinism()) return false;
  if (!input.is_cuda()) return true;
  const at::Context& flags = at::globalContext();
  return cudnn_enabled && flags.userEnabledCuDNN() &&
         (input.scalar_type() != at::kFloat || allow_tf32 == flags.allowTF32CuDNN(at::Float32Op::CONV));
}

// aten::_convolution, which is what torch.jit.trace records.
Tensor traced_convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                          IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                          bool transposed, IntArrayRef output_padding, Word groups, bool benchmark,
                          bool deterministic, bool cudnn_enabled, bool allow_tf32) {
  const auto by_pytorch = [&] {
    const c10::impl::ExcludeDispatchKeyGuard in_stock_kernel(STOCK_MARK);
    return at::native::_convolution(input, weight, bias, stride, padding, dilation, transposed,
                                    output_padding, groups, benchmark, deterministic, cudnn_enabled,
                                    allow_tf32);
  };
  if (!is_served(input, deterministic, cudnn_enabled, allow_tf32)) return by_pytorch();
  benchmark = at::globalContext().benchmarkCuDNN();  // As when PyTorch's kernel was a candidate.
  deterministic = wants_determinism();
  return forward(FORWARD, by_pytorch, input, weight, bias.value_or(Tensor()), stride, padding,
                 dilation, transposed, output_padding, groups);
}

// PyTorch's kernels for cuDNN are in a library that the launcher does not link. So this one has the
// key before theirs, BackendSelect, and reaches them through the dispatcher.
template <bool transposed>
Tensor through_cudnn(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
                     c10::SymIntArrayRef padding, c10::SymIntArrayRef output_padding,
                     c10::SymIntArrayRef stride, c10::SymIntArrayRef dilation, c10::SymInt groups,
                     bool benchmark, bool deterministic, bool allow_tf32) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const auto by_pytorch = [&] {
    if (transposed) {
      return at::_ops::cudnn_convolution_transpose::redispatch(
          keys, input, weight, padding, output_padding, stride, dilation, groups, benchmark,
          deterministic, allow_tf32);
    }
    return at::_ops::cudnn_convolution::redispatch(keys, input, weight, padding, stride, dilation,
                                                   groups, benchmark, deterministic, allow_tf32);
  };
  const c10::DispatchKey next = keys.highestPriorityTypeId();
  const bool is_dense = next == c10::DispatchKey::CUDA || next == c10::DispatchKey::CPU;
  if (!is_dense || !is_served(input, deterministic, true, allow_tf32)) return by_pytorch();
  benchmark = at::globalContext().benchmarkCuDNN();  // As when PyTorch's kernel was a candidate.
  deterministic = wants_determinism();
  return forward(CUDNN, by_pytorch, input, weight, Tensor(), C10_AS_INTARRAYREF_SLOW(stride),
                 C10_AS_INTARRAYREF_SLOW(padding), C10_AS_INTARRAYREF_SLOW(dilation), transposed,
                 C10_AS_INTARRAYREF_SLOW(output_padding), groups.expect_int());
}

Tensor cudnn_convolution(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
                         c10::SymIntArrayRef padding, c10::SymIntArrayRef stride,
                         c10::SymIntArrayRef dilation, c10::SymInt groups, bool benchmark,
                         bool deterministic, bool allow_tf32) {
  return through_cudnn<false>(keys, input, weight, padding, {}, stride, dilation, std::move(groups),
                              benchmark, deterministic, allow_tf32);
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad_output, const Tensor& input, const Tensor& weight,
    at::OptionalIntArrayRef bias_sizes, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, Word groups,
    std::array<bool, 3> wanted) {
  const auto by_pytorch = [&](const Tensor& gradient, std::array<bool, 3> mask) {
    return at::native::convolution_backward(gradient, input, weight, bias_sizes, stride, padding,
                                            dilation, transposed, output_padding, groups, mask);
  };
  if (is_left_to_pytorch()) return by_pytorch(grad_output, wanted);
  const Signature signature(BACKWARD, grad_output, input, weight,
                            bias_sizes.value_or(IntArrayRef()), stride, padding, dilation,
                            transposed, output_padding, groups, wanted[0], wanted[1], wanted[2]);
  const auto layer = [&] {
    return Signature(BACKWARD, weight, stride, padding, dilation, transposed, output_padding, groups,
                     wanted[0], wanted[1], wanted[2]);
  };
  if (const auto entry = entry_for(signature, layer)) try {
    const Step *for_input = entry->step(0), *for_weight = entry->step(1);
    if (!for_input && !for_weight) return by_pytorch(grad_output, wanted);
    const IValue given[] = {grad_output, input, weight};
    std::vector<IValue> kept;
    const Arguments operands = arrange(*entry, given, kept);
    const std::array<bool, 3> left = {wanted[0] && !for_input, wanted[1] && !for_weight,
                                      wanted[2] && !for_weight};
    Tensor grad_input, grad_weight, grad_bias;
    if (left[0] || left[1] || left[2]) {
      std::tie(grad_input, grad_weight, grad_bias) = by_pytorch(operands[0].toTensor(), left);
    }
    if (for_input) {
      Results results = run(*for_input, operands);
      grad_input = results.empty() ? Tensor() : std::move(results[0]);
    }
    if (for_weight) {
      Results results = run(*for_weight, operands);
      grad_weight = results.empty() ? Tensor() : std::move(results[0]);
      grad_bias = results.size() > 1 ? std::move(results[1]) : Tensor();
      if (wanted[2] && !grad_bias.defined()) {
        const Word axes[] = {0, 2, 3, 4};
        grad_bias = operands[0].toTensor().sum(IntArrayRef(axes, grad_output.dim() - 1));
      }
    }
    if ((!for_input || grad_input.defined()) && (!for_weight || grad_weight.defined())) {
      return {grad_input, grad_weight, grad_bias};
    }
  } catch (const c10::OutOfMemoryError&) {
  }
  const auto answer =
      ask_python("convtune::serve_convolution_backward",
                 {grad_output, input, weight, bias_sizes ? IValue(*bias_sizes) : IValue(), stride,
                  padding, dilation, transposed, output_padding, groups, wanted});
  table.remember(signature, answer[3]);
  dynamic_layers.remember(layer(), answer[4]);
  const auto tensor = [&](int i) { return answer[i].isTensor() ? answer[i].toTensor() : Tensor(); };
  return {tensor(0), tensor(1), tensor(2)};
}

}  // namespace convtune
