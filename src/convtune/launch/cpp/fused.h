// The kernels of convtune::fused_conv and convtune::fused_conv_inference. They are boxed, as the
// calls come from Python, and on a miss go back to it.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/convolution_native.h>
#include <c10/util/bit_cast.h>
#include <unistd.h>

#include "table.h"

namespace convtune {

// The schema's arguments, as in integrations/torch/fused_call.py.
struct FusedCall {
  static constexpr size_t COUNT = 18;
  const c10::IValue &input, &weight, &bias, &side, &scale, &scales, &side_scale, &side_scales;
  const c10::IValue &stride, &low, &high, &dilation, &groups;
  const c10::IValue &activation, &negative_slope, &channels_last, &algorithm, &vectored;

  template <size_t... Index>
  static FusedCall on(const torch::jit::Stack& stack, std::index_sequence<Index...>) {
    return {stack[stack.size() - COUNT + Index]...};
  }
  static FusedCall on(const torch::jit::Stack& stack) {
    return on(stack, std::make_index_sequence<COUNT>());
  }

  std::array<const c10::IValue*, 6> tensors() const {
    return {&input, &weight, &bias, &side, &scales, &side_scales};
  }
};

// integrations/torch/fused_kernel.py writes them.
struct FusedRoute {
  std::array<Words, 6> copy_strides;
  Job job;

  explicit FusedRoute(Reader in)
      : copy_strides{in.list(), in.list(), in.list(), in.list(), in.list(), in.list()}, job(in) {}
};

Table<FusedRoute>& fused_routes = *new Table<FusedRoute>;

const Tensor& tensor_or_none(const c10::IValue& value) {
  static const Tensor& none = *new Tensor;
  return value.isTensor() ? value.toTensor() : none;
}

// Without enable(), the settings follow the environment from call to call. setenv() gives each
// new entry a new address, so no text need be read.
Word environment_stamp() {
  uint64_t stamp = 0;
  for (char** entry = environ; entry && *entry; ++entry) {
    stamp = stamp * 0x9e3779b97f4a7c15 + reinterpret_cast<uintptr_t>(*entry);
  }
  return stamp;
}

Signature signature_of(const FusedCall& call) {
  Signature signature(environment_stamp(), call.scale.toDouble() == 1,
                      call.side_scale.toDouble() == 1, call.groups.toInt(),
                      call.activation.toStringView(), call.channels_last.toBool(),
                      c10::bit_cast<Word>(call.negative_slope.toDouble()), call.algorithm.isNone(),
                      call.vectored.toBool());
  if (!call.algorithm.isNone()) signature.add(call.algorithm.toStringView());
  for (const auto* tensor : call.tensors()) signature.add(tensor_or_none(*tensor));
  for (const auto* list : {&call.stride, &call.low, &call.high, &call.dilation}) {
    signature.add(Word(list->toListRef().size()));
    for (const auto& number : list->toListRef()) signature.add(number.toInt());
  }
  return signature;
}

Word scale_word(const c10::IValue& number, const Tensor& by_channel) {
  return by_channel.defined() ? address(by_channel)
                              : c10::bit_cast<uint32_t>(float(number.toDouble()));
}

// A job without a program is a plain convolution, evenly padded, that PyTorch won.
Tensor by_pytorch(const Job& job, const FusedCall& call, const Tensor& input, const Tensor& weight,
                  const Tensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DeviceGuard guard(input.device());
  const Tensor out = at::native::convolution(
      input, weight, bias, call.stride.toDimVector(), call.low.toDimVector(),
      call.dilation.toDimVector(), false, at::DimVector(input.dim() - 2, 0), call.groups.toInt());
  if (out.strides() == IntArrayRef(job.strides)) return out;
  for (Word axis = 0; axis < out.dim(); ++axis) {
    if (out.size(axis) > 1 && out.stride(axis) != job.strides[axis]) {
      return arranged(out, job.strides);
    }
  }
  return out.as_strided(job.sizes, job.strides);
}

// Undefined if the route fails.
Tensor follow(const FusedRoute& route, const FusedCall& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto operand = [&](int index, std::optional<at::ScalarType> dtype = std::nullopt) {
    return arranged(tensor_or_none(*call.tensors()[index]), route.copy_strides[index], dtype);
  };
  const Tensor input = operand(0), weight = operand(1), bias = operand(2), side = operand(3);
  if (!route.job.program) return by_pytorch(route.job, call, input, weight, bias);
  const Tensor scales = operand(4, at::kFloat), side_scales = operand(5, at::kFloat);
  const Extras extras = {address(side), scale_word(call.scale, scales),
                         scale_word(call.side_scale, side_scales)};
  const Tensor out = run(route.job, input, weight, bias, extras);
  if (out.defined()) finish_bias(route.job, out, bias);
  return out;
}

void fused_conv(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const auto call = FusedCall::on(*stack);
  const Signature signature = signature_of(call);
  Tensor out;
  if (const auto route = fused_routes.find(signature)) out = follow(*route, call);
  if (!out.defined()) {
    const auto answer = ask_python("convtune::serve_fused_conv", call.input.toTensor(),
                                   {stack->end() - FusedCall::COUNT, stack->end()});
    fused_routes.remember(signature, answer[1]);
    out = answer[0].toTensor();
  }
  torch::jit::drop(*stack, FusedCall::COUNT);
  stack->emplace_back(std::move(out));
}

// The derivative is recorded in Python, which only a call that needs one has to pay for.
void fused_conv_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  if (c10::GradMode::is_enabled()) {
    for (const auto* value : FusedCall::on(*stack).tensors()) {
      const Tensor& tensor = tensor_or_none(*value);
      if (tensor.defined() && tensor.requires_grad()) {
        return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
      }
    }
  }
  const at::AutoDispatchBelowAutograd below_autograd;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace convtune
