// The known calls, looked up by everything that can change their plans.

#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>

#include <atomic>
#include <ctime>
#include <string_view>
#include <unordered_map>

#include "entry.h"

namespace convtune {

// Counts changes of the settings, so that an entry which arrives after one is never found.
std::atomic<Word> generation = 0;
std::atomic<bool> enabled = false;  // The hooks can outlast disable(): see hooks.py.

class Signature {
 public:
  template <class... Parts>
  explicit Signature(const Parts&... parts) {
    const at::Context& flags = at::globalContext();
    add(Word(flags.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)));
    add(Word(flags.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV)));
    add(flags.deterministicCuDNN() || flags.deterministicAlgorithms());
    add(flags.userEnabledCuDNN());
    add(flags.userEnabledMkldnn());
    add(generation.load());
    (add(parts), ...);
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(Word)};
  }

  void add(Word word) { words_.push_back(word); }
  void add(std::string_view text) {
    add(Word(text.size()));
    words_.append((text.size() + sizeof(Word) - 1) / sizeof(Word), 0);
    text.copy(reinterpret_cast<char*>(words_.end()) - text.size(), text.size());
  }
  void add(IntArrayRef list) {
    add(Word(list.size()));
    words_.append(list.begin(), list.end());
  }
  void add(const Tensor& tensor) {
    if (!tensor.defined()) return add(-1);
    add(tensor.sizes());
    add(tensor.strides());
    add(Word(tensor.scalar_type()));
    add(Word(tensor.device().type()));
    add(tensor.device().index());
    add(address(tensor) % 16);
  }

 private:
  c10::SmallVector<Word, 128> words_;
};

// Nanoseconds, on the clock of Python's time.monotonic().
Word now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * Word(1'000'000'000) + time.tv_nsec;
}

// As in torch_internals.py. Python has to see such a call, to hold the winner that it gets.
bool may_be_recomputed() {
  const auto& autograd = c10::AutogradState::get_tls_state();
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() ||
         !(autograd.get_fw_grad_mode() || autograd.get_inference_mode());
}

// Dropping a value takes the GIL, so that never happens under the lock.
template <class Value>
class Table {
 public:
  std::shared_ptr<const Value> find(const Signature& signature, bool even_expired = false) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(signature.bytes());
    if (found == entries_.end()) return nullptr;
    const Entry& entry = found->second;
    if (even_expired || entry.expires == NEVER) return entry.value;
    return now() < entry.expires && !may_be_recomputed() ? entry.value : nullptr;
  }

  // `encoded` is a tensor of words, or None for a call that Python has to keep serving.
  void remember(const Signature& signature, const IValue& encoded) {
    if (!encoded.isTensor() || !encoded.toTensor().defined()) return;
    Reader in{encoded.toTensor()};
    Entry entry{in.word(), std::make_shared<const Value>(in)};
    Entries dropped;
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= MAX_ENTRIES) dropped.swap(entries_);
    std::swap(entries_[std::string(signature.bytes())], entry);
  }

  void clear() {
    Entries dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(entries_);
  }

 private:
  static constexpr size_t MAX_ENTRIES = 1 << 14;
  static constexpr Word NEVER = INT64_MAX;
  struct Entry {
    Word expires;
    std::shared_ptr<const Value> value;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using Entries = std::unordered_map<std::string, Entry, Hash, std::equal_to<>>;
  std::mutex mutex_;
  Entries entries_;
};

// Never destroyed: other threads may convolve while the process exits.
Table<DispatchEntry>& table = *new Table<DispatchEntry>;

// The call's results, and then what to remember.
std::vector<IValue> ask_python(const char* handler, torch::jit::Stack stack) {
  const IValue& first = stack[0].isList() ? stack[0].toListRef().at(0) : stack[0];
  const auto key = first.toTensor().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  c10::Dispatcher::singleton().findSchemaOrThrow(handler, "").redispatchBoxed(
      c10::DispatchKeySet(key), &stack);
  return stack[0].toListRef().vec();
}

}  // namespace convtune
