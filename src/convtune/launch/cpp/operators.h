// The kernels of convtune's own operators. They are boxed, as the calls come from Python, and on
// a miss go back to it. All that they know of an operator is its Operator, which Python gives them.

#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <unistd.h>

#include "table.h"

namespace convtune {

struct Operator {
  std::string miss_handler;
  // A letter for each argument: tensor, list, int, float, bool, string, or n for a number that is
  // an operand. Capitals may be None, or left out. An m, which comes first, is a list of all the
  // operands. The results are then a list too.
  std::string kinds;
  size_t results;

  bool has_lists() const { return kinds[0] == 'm'; }
};

// Without enable(), the settings follow the environment from call to call. setenv() gives each
// new entry a new address, so no text need be read.
Word environment_stamp() {
  uint64_t stamp = 0;
  for (char** entry = environ; entry && *entry; ++entry) {
    stamp = stamp * 0x9e3779b97f4a7c15 + reinterpret_cast<uintptr_t>(*entry);
  }
  return stamp;
}

Signature signature_of(const Operator& op, Arguments arguments) {
  Signature signature(reinterpret_cast<Word>(&op), enabled ? 0 : environment_stamp());
  const char* kind = op.kinds.data();
  for (const IValue* each = arguments.begin(); each != arguments.end(); ++each, ++kind) {
    const IValue& value = *each;
    switch (value.isNone() ? 0 : *kind) {
      case 0: signature.add(-1); break;
      case 't': case 'T': signature.add(value.toTensor()); break;
      case 'n': signature.add(value.toDouble() == 1); break;
      case 'f': signature.add(c10::bit_cast<Word>(value.toDouble())); break;
      case 'i': signature.add(value.toInt()); break;
      case 'b': case 'B': signature.add(value.toBool()); break;
      case 's': case 'S': signature.add(value.toStringView()); break;
      case 'm':
        signature.add(Word(value.toListRef().size()));
        for (const IValue& tensor : value.toListRef()) signature.add(tensor.toTensor());
        break;
      default:
        const Arguments list = value.toListRef();
        signature.add(Word(list.size()));
        for (const IValue& number : list) signature.add(number.toInt());
    }
  }
  return signature;
}

// None if the entry fails.
Results follow(const Operator& op, const DispatchEntry& entry, Arguments arguments) try {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<IValue> kept;
  if (op.has_lists()) return run(entry.steps[0], arrange(entry, arguments[0].toListRef(), kept));
  Results results = run(entry.steps[0], arrange(entry, arguments, kept));
  if (results.size() > op.results) results.resize(op.results);
  return results;
} catch (const c10::OutOfMemoryError&) {  // Python has ways that need less.
  return {};
}

struct Kernel : c10::OperatorKernel {
  const Operator& op;

  explicit Kernel(const Operator& op) : op(op) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, op.kinds.size());
    const Signature signature = signature_of(op, arguments);
    Results results;
    if (const auto entry = table.find(signature)) results = follow(op, *entry, arguments);
    if (results.empty()) {
      const auto answer = ask_python(op.miss_handler.c_str(), arguments.vec());
      table.remember(signature, answer.back());
      for (size_t i = 0; i + 1 < answer.size(); ++i) results.push_back(answer[i].toTensor());
    }
    torch::jit::drop(*stack, op.kinds.size());
    if (op.has_lists()) stack->emplace_back(c10::List<Tensor>(at::TensorList(results)));
    else for (Tensor& result : results) stack->emplace_back(std::move(result));
  }
};

// The derivative is recorded in Python, which only a call that needs one has to pay for.
void autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  if (c10::GradMode::is_enabled()) {
    for (const IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
      if (value.isTensor() && value.toTensor().requires_grad()) {
        return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
      }
    }
  }
  const at::AutoDispatchBelowAutograd below_autograd;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace convtune
